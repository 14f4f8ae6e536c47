; The floating-point environment on x86-64, for pool.ll. Kernels and libm use SSE, which MXCSR controls.

; Set the default environment, and give what @leave.environment needs to undo that.
define internal i64 @enter.environment() nounwind {
entry:
  %word = alloca i32
  call void @llvm.x86.sse.stmxcsr(ptr %word)
  %found = load i32, ptr %word
  %controls = and i32 %found, -64  ; The low six bits only record exceptions.
  %usual = icmp eq i32 %controls, 8064  ; all traps masked, round to nearest, no FTZ and no DAZ
  br i1 %usual, label %keep, label %set

keep:
  ret i64 -1

set:
  store i32 8064, ptr %word
  call void @llvm.x86.sse.ldmxcsr(ptr %word)
  %saved = zext i32 %found to i64
  ret i64 %saved
}

define internal void @leave.environment(i64 %saved) nounwind {
entry:
  %word = alloca i32
  %unchanged = icmp eq i64 %saved, -1
  br i1 %unchanged, label %done, label %restore

restore:
  %found = trunc i64 %saved to i32
  store i32 %found, ptr %word
  call void @llvm.x86.sse.ldmxcsr(ptr %word)
  br label %done

done:
  ret void
}
