; Atomic additions to f32 elements that stay accurate however many there are. It is compiled with pool.ll.
;
; A term of at least 1/128 of its element is added at once, and loses less than 1e-5 of itself. Smaller ones
; would come to be ignored, so a worker sums them in f64 in its ledger, a hash table by address, and adds
; those sums when it leaves the job.
;
; A thread must see its own additions to an element that it has to itself. So terms are held back only once
; two threads have added to the element: to read it or store to it would then be a race. Until then they are
; added at once, and the ledger keeps only the residual, which is what rounding took off, for the next term.

; The entries or null, the log2 of their number, how many more may be filled, and the job's workers.
%Ledger = type { ptr, i64, i64, i64 }

; An element or null, the one thread that has added to it or -1, and what is still owed to it.
; With one thread that is a residual.
%Entry = type { ptr, i64, double }

declare ptr @calloc(i64, i64)
declare void @free(ptr)

; %thread tells threads apart. It is -1 if the term may be held back in any case. The result is the old value,
; unless terms have been held back.
define internal float @contribute(ptr %ledger, ptr %element, float %term, i64 %thread) nounwind {
entry:
  %workers.at = getelementptr %Ledger, ptr %ledger, i64 0, i32 3
  %workers = load i64, ptr %workers.at
  %only = icmp eq i64 %workers, 1
  %old = load atomic float, ptr %element monotonic, align 4
  %old.size = call float @llvm.fabs.f32(float %old)
  %size = call float @llvm.fabs.f32(float %term)
  %scaled = fmul float %size, 128.0
  %below = fcmp olt float %scaled, %old.size
  %nonzero = fcmp ogt float %size, 0.0
  %small = and i1 %below, %nonzero
  br i1 %small, label %look, label %add

look:
  %found = call ptr @entry.for(ptr %ledger, ptr %element, i64 %thread)
  %missing = icmp eq ptr %found, null
  br i1 %missing, label %add, label %judge

judge:
  %owner.at = getelementptr %Entry, ptr %found, i64 0, i32 1
  %owner = load i64, ptr %owner.at
  %same = icmp eq i64 %owner, %thread
  %named = icmp ne i64 %thread, -1
  %alone = and i1 %same, %named
  %owed.at = getelementptr %Entry, ptr %found, i64 0, i32 2
  %owed = load double, ptr %owed.at
  %wide = fpext float %term to double
  br i1 %alone, label %compensate, label %hold

hold:
  store i64 -1, ptr %owner.at
  %more = fadd double %owed, %wide
  store double %more, ptr %owed.at
  ret float %old

  ; A residual that is too large for the element is from before a store or an overflow.
compensate:
  %seen.bits = load atomic i32, ptr %element monotonic, align 4
  %seen = bitcast i32 %seen.bits to float
  %seen.wide = fpext float %seen to double
  %seen.size = call double @llvm.fabs.f64(double %seen.wide)
  %owed.size = call double @llvm.fabs.f64(double %owed)
  %owed.scaled = fmul double %owed.size, 4194304.0
  %plausible = fcmp olt double %owed.scaled, %seen.size
  %carried = select i1 %plausible, double %owed, double 0.0
  %whole = fadd double %wide, %carried
  %exact = fadd double %seen.wide, %whole
  %rounded = fptrunc double %exact to float
  %rounded.bits = bitcast float %rounded to i32
  br i1 %only, label %put, label %swap

put:
  store float %rounded, ptr %element
  br label %note

swap:
  %outcome = cmpxchg ptr %element, i32 %seen.bits, i32 %rounded.bits seq_cst monotonic
  %swapped = extractvalue { i32, i1 } %outcome, 1
  br i1 %swapped, label %note, label %compensate

note:
  %rounded.wide = fpext float %rounded to double
  %residual = fsub double %exact, %rounded.wide
  store double %residual, ptr %owed.at
  ret float %seen

add:
  br i1 %only, label %plainly, label %atomically

plainly:
  %present = load float, ptr %element  ; A ledger that was renewed may have changed it.
  %new = fadd float %present, %term
  store float %new, ptr %element
  ret float %present

atomically:
  %before = atomicrmw fadd ptr %element, float %term seq_cst
  ret float %before
}

; The element's entry, which is made for %thread if there is none. Null if there is no memory for it.
define internal ptr @entry.for(ptr %ledger, ptr %element, i64 %thread) nounwind {
entry:
  %room.at = getelementptr %Ledger, ptr %ledger, i64 0, i32 2
  %room = load i64, ptr %room.at
  %full = icmp eq i64 %room, 0
  br i1 %full, label %renew, label %hash

renew:
  %renewed = call i1 @renew(ptr %ledger)
  br i1 %renewed, label %hash, label %fail

hash:
  %fields = load %Ledger, ptr %ledger
  %entries = extractvalue %Ledger %fields, 0
  %bits = extractvalue %Ledger %fields, 1
  %left = extractvalue %Ledger %fields, 2
  %spare = sub i64 64, %bits
  %last = lshr i64 -1, %spare
  %address = ptrtoint ptr %element to i64
  %number = lshr i64 %address, 2
  %mixed = mul i64 %number, -7046029254386353131  ; 2^64 over the golden ratio
  %home = lshr i64 %mixed, %spare
  br label %probe

probe:
  %slot = phi i64 [ %home, %hash ], [ %next, %other ]
  %at = getelementptr %Entry, ptr %entries, i64 %slot
  %holder = load ptr, ptr %at
  %matches = icmp eq ptr %holder, %element
  br i1 %matches, label %done, label %other

other:
  %following = add i64 %slot, 1
  %next = and i64 %following, %last
  %empty = icmp eq ptr %holder, null
  br i1 %empty, label %fill, label %probe

fill:
  store ptr %element, ptr %at
  %owner.at = getelementptr %Entry, ptr %at, i64 0, i32 1
  store i64 %thread, ptr %owner.at
  %less = sub i64 %left, 1
  store i64 %less, ptr %room.at
  br label %done

done:
  ret ptr %at

fail:
  ret ptr null
}

; Settle the ledger and start a larger one, of 2^5 to 2^21 entries, so that its cost follows the job's.
; No more than half of them are filled. Settling rounds each element once, so it must be rare.
define internal i1 @renew(ptr %ledger) nounwind {
  call void @settle(ptr %ledger)
  %fields = load %Ledger, ptr %ledger
  %before = extractvalue %Ledger %fields, 1
  %grown = add i64 %before, 2
  %enough = call i64 @llvm.smax.i64(i64 %grown, i64 5)
  %bits = call i64 @llvm.smin.i64(i64 %enough, i64 21)
  %count = shl i64 1, %bits
  %entries = call ptr @calloc(i64 %count, i64 24)
  %allocated = icmp ne ptr %entries, null
  %half = lshr i64 %count, 1
  %room = select i1 %allocated, i64 %half, i64 0
  %1 = insertvalue %Ledger %fields, ptr %entries, 0
  %2 = insertvalue %Ledger %1, i64 %bits, 1
  %3 = insertvalue %Ledger %2, i64 %room, 2
  store %Ledger %3, ptr %ledger
  ret i1 %allocated
}

; Add the terms that were held back, and free the entries.
define internal void @settle(ptr %ledger) nounwind {
entry:
  %fields = load %Ledger, ptr %ledger
  %entries = extractvalue %Ledger %fields, 0
  %bits = extractvalue %Ledger %fields, 1
  %count = shl i64 1, %bits
  %none = icmp eq ptr %entries, null
  br i1 %none, label %done, label %look

look:
  %slot = phi i64 [ 0, %entry ], [ %next, %step ]
  %at = getelementptr %Entry, ptr %entries, i64 %slot
  %owed.at = getelementptr %Entry, ptr %at, i64 0, i32 2
  %owed = load double, ptr %owed.at
  %owner.at = getelementptr %Entry, ptr %at, i64 0, i32 1
  %owner = load i64, ptr %owner.at
  %held = icmp eq i64 %owner, -1
  br i1 %held, label %pay, label %step

pay:
  %element = load ptr, ptr %at
  %term = fptrunc double %owed to float
  atomicrmw fadd ptr %element, float %term monotonic
  br label %step

step:
  %next = add i64 %slot, 1
  %more = icmp ult i64 %next, %count
  br i1 %more, label %look, label %release

release:
  call void @free(ptr %entries)
  br label %done

done:
  ret void
}
