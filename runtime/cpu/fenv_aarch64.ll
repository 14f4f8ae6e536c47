; The floating-point environment on AArch64, for pool.ll. It is the register FPCR, whose default is zero.

; Set the default environment, and give what @leave.environment needs to undo that.
define internal i64 @enter.environment() nounwind {
entry:
  %found = call i64 @llvm.aarch64.get.fpcr()
  %usual = icmp eq i64 %found, 0
  br i1 %usual, label %done, label %set

set:
  call void @llvm.aarch64.set.fpcr(i64 0)
  br label %done

done:
  ret i64 %found
}

define internal void @leave.environment(i64 %saved) nounwind {
entry:
  %unchanged = icmp eq i64 %saved, 0
  br i1 %unchanged, label %done, label %restore

restore:
  call void @llvm.aarch64.set.fpcr(i64 %saved)
  br label %done

done:
  ret void
}
