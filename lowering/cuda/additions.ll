; What the hardware's atomic addition of f32 lacks. additions.py tells when each is called.

; The table of residuals has an entry for each element and binade. With the binade in the key, a residual is
; never added to a much smaller value that has been stored in the element since.
%Entry = type { i64, double }

; Add without flushing subnormals, and give the old value.
define float @kerngrad_add_tiny(i64 %address, float %term) noinline nounwind {
entry:
  %element = inttoptr i64 %address to ptr addrspace(1)
  %first = load volatile i32, ptr addrspace(1) %element
  br label %try

try:
  %expected = phi i32 [ %first, %entry ], [ %found, %try ]
  %old = bitcast i32 %expected to float
  %new = fadd float %old, %term
  %bits = bitcast float %new to i32
  %outcome = cmpxchg ptr addrspace(1) %element, i32 %expected, i32 %bits syncscope("device") monotonic monotonic
  %found = extractvalue { i32, i1 } %outcome, 0
  %swapped = extractvalue { i32, i1 } %outcome, 1
  br i1 %swapped, label %done, label %try

done:
  ret float %old
}

; An element that held %old has had %term added. Keep what rounding took off, and once that has grown to the
; element's last place, add it. The low six bits of %table are the log2 of its number of entries.
define void @kerngrad_compensate(i64 %table, i64 %address, float %old, float %term) noinline nounwind {
entry:
  %new = fadd float %old, %term
  %residual = call double @residual(float %old, float %term)
  %inexact = fcmp one double %residual, 0.0
  br i1 %inexact, label %hash, label %done

hash:
  %new.bits = bitcast float %new to i32
  %binade = lshr i32 %new.bits, 23
  %binade.wide = zext i32 %binade to i64
  %tag = shl i64 %binade.wide, 55
  %key = xor i64 %address, %tag
  %bits = and i64 %table, 63
  %start = sub i64 %table, %bits
  %entries = inttoptr i64 %start to ptr addrspace(1)
  %spare = sub i64 64, %bits
  %last = lshr i64 -1, %spare
  %mixed = mul i64 %key, -7046029254386353131  ; 2^64 over the golden ratio
  %home = lshr i64 %mixed, %spare
  br label %probe

probe:
  %tries = phi i64 [ 0, %hash ], [ %next, %other ]
  %position = add i64 %home, %tries
  %slot = and i64 %position, %last
  %at = getelementptr %Entry, ptr addrspace(1) %entries, i64 %slot
  %claim = cmpxchg ptr addrspace(1) %at, i64 0, i64 %key syncscope("device") monotonic monotonic
  %holder = extractvalue { i64, i1 } %claim, 0
  %claimed = extractvalue { i64, i1 } %claim, 1
  %matches = icmp eq i64 %holder, %key
  %ours = or i1 %claimed, %matches
  br i1 %ours, label %keep, label %other

other:
  %next = add i64 %tries, 1
  %full = icmp eq i64 %next, 32
  br i1 %full, label %done, label %probe

keep:
  %owed.at = getelementptr %Entry, ptr addrspace(1) %at, i64 0, i32 1
  %before = atomicrmw fadd ptr addrspace(1) %owed.at, double %residual syncscope("device") monotonic
  %owed = fadd double %before, %residual
  %owed.size = call double @llvm.fabs.f64(double %owed)
  %scaled = fmul double %owed.size, 8388608.0
  %new.wide = fpext float %new to double
  %new.size = call double @llvm.fabs.f64(double %new.wide)
  %due = fcmp oge double %scaled, %new.size
  br i1 %due, label %pay, label %done

pay:
  %taken.bits = atomicrmw xchg ptr addrspace(1) %owed.at, i64 0 syncscope("device") monotonic
  %taken = bitcast i64 %taken.bits to double
  %payment = fptrunc double %taken to float
  %payment.size = call float @llvm.fabs.f32(float %payment)
  %tiny = fcmp olt float %payment.size, 0x39B0000000000000  ; 2^-100
  br i1 %tiny, label %slowly, label %quickly

slowly:
  %found.slowly = call float @kerngrad_add_tiny(i64 %address, float %payment)
  br label %change

quickly:
  %element = inttoptr i64 %address to ptr addrspace(1)
  %found.quickly = atomicrmw fadd ptr addrspace(1) %element, float %payment syncscope("device") monotonic
  br label %change

change:
  %found = phi float [ %found.slowly, %slowly ], [ %found.quickly, %quickly ]
  %rest = call double @residual(float %found, float %payment)
  %finite = fcmp ord double %rest, 0.0
  %kept = select i1 %finite, double %rest, double 0.0
  atomicrmw fadd ptr addrspace(1) %owed.at, double %kept syncscope("device") monotonic
  br label %done

done:
  ret void
}

; What rounding takes off a sum, or NaN if that is not finite.
define internal double @residual(float %old, float %term) nounwind {
  %new = fadd float %old, %term
  %added = fsub float %new, %old
  %narrow = fsub float %term, %added
  %nothing = fsub float %new, %new
  %checked = fadd float %narrow, %nothing
  %wide = fpext float %checked to double
  ret double %wide
}
