// RUN: kopt %s --split-input-file --verify-diagnostics | kopt --split-input-file | filecheck %s

// Each op prints as it was written.
llvm.func @all(%p: !llvm.ptr, %x: f32, %n: i32) {
  // CHECK: %v = llvmx.splat %x : vector<4xf32>
  %v = llvmx.splat %x : vector<4xf32>
  // CHECK: %less = llvmx.fcmp %v, %v {predicate = "olt"} : vector<4xi1>
  %less = llvmx.fcmp %v, %v {predicate = "olt"} : vector<4xi1>
  // CHECK: %w = llvmx.select %less, %v, %v : vector<4xf32>
  %w = llvmx.select %less, %v, %v : vector<4xf32>
  // CHECK: %y = llvmx.extractelement %w, %n : f32
  %y = llvmx.extractelement %w, %n : f32
  // CHECK: %signed = llvmx.fptosi %y : i32
  %signed = llvmx.fptosi %y : i32
  // CHECK: %unsigned = llvmx.fptoui %y : i32
  %unsigned = llvmx.fptoui %y : i32
  // CHECK: %frozen = llvmx.freeze %signed : i32
  %frozen = llvmx.freeze %signed : i32
  // CHECK: %back = llvmx.uitofp %unsigned : f64
  %back = llvmx.uitofp %unsigned : f64
  // CHECK: %old = llvmx.atomicrmw %p, %x {operation = "fadd", syncscope = "device"} : f32
  %old = llvmx.atomicrmw %p, %x {operation = "fadd", syncscope = "device"} : f32
  // CHECK: %seen = llvmx.cmpxchg %p, %n, %frozen : i32
  %seen = llvmx.cmpxchg %p, %n, %frozen : i32
  // CHECK: llvmx.fence {syncscope = "device"}
  llvmx.fence {syncscope = "device"}
  llvm.return
}

// -----

llvm.func @predicate(%x: f32) {
  // expected-error @below {{the predicate must be one of}}
  %c = llvmx.fcmp %x, %x {predicate = "less"} : i1
  llvm.return
}

// -----

llvm.func @select(%x: f32) {
  // expected-error @below {{the operands must be (i1, f32, f32)}}
  %y = llvmx.select %x, %x, %x : f32
  llvm.return
}

// -----

llvm.func @splat(%x: f32) {
  // expected-error @below {{the result must be a vector}}
  %v = llvmx.splat %x : f32
  llvm.return
}

// -----

llvm.func @extract(%n: i32) {
  // expected-error @below {{the operand must be a vector}}
  %y = llvmx.extractelement %n, %n : i32
  llvm.return
}

// -----

llvm.func @freeze(%n: i32) {
  // expected-error @below {{the result must be (i32), not (i64)}}
  %y = llvmx.freeze %n : i64
  llvm.return
}

// -----

llvm.func @cast(%n: i32) {
  // expected-error @below {{the operand must be a float}}
  %y = llvmx.fptosi %n : i32
  llvm.return
}

// -----

llvm.func @operation(%p: !llvm.ptr, %n: i32) {
  // expected-error @below {{the result must be a float}}
  %y = llvmx.atomicrmw %p, %n {operation = "fadd"} : i32
  llvm.return
}

// -----

llvm.func @scope(%p: !llvm.ptr, %n: i32) {
  // expected-error @below {{the only scope is "device"}}
  %y = llvmx.cmpxchg %p, %n, %n {syncscope = "warp"} : i32
  llvm.return
}
