// RUN: kopt %s -p verify-kernel --split-input-file --verify-diagnostics | filecheck %s

// CHECK-LABEL: @valid
// CHECK-NEXT:  %unused = kernel.add %v, %v : f32
kernel.func @valid(%v: f32) {
  %unused = kernel.add %v, %v : f32
  kernel.yield
}

// -----

kernel.func @constant_too_large() {
  // expected-error @below {{128 does not fit its type}}
  %r = kernel.constant 128 : i8
  kernel.yield
}

// -----

kernel.func @constant_negative() {
  // expected-error @below {{-1 does not fit its type}}
  %r = kernel.constant -1 : ui32
  kernel.yield
}

// -----

kernel.func @constant_without_a_point() {
  // expected-error @below {{needs a decimal point}}
  %r = kernel.constant 1 : f32
  kernel.yield
}

// -----

kernel.func @constant_fraction() {
  // expected-error @below {{1.5 does not fit its type}}
  %r = kernel.constant 1.5 : i32
  kernel.yield
}

// -----

kernel.func @constant_of_unknown_type() {
  // expected-error @below {{not f16}}
  %r = kernel.constant 1.0 : f16
  kernel.yield
}

// -----

kernel.func @mixed_operands(%v: f32, %w: f64) {
  // expected-error @below {{the operands must be (f32, f32), not (f32, f64)}}
  %r = kernel.add %v, %w : f32
  kernel.yield
}

// -----

kernel.func @mixed_signs(%m: i32, %n: ui32) {
  // expected-error @below {{the operands must be (i32, i32), not (i32, ui32)}}
  %r = kernel.lt %m, %n : i1
  kernel.yield
}

// -----

kernel.func @wrong_result(%v: f32) {
  // expected-error @below {{the result must be (f32), not (f64)}}
  %r = kernel.mul %v, %v : f64
  kernel.yield
}

// -----

kernel.func @too_few_operands(%v: f32) {
  // expected-error @below {{3 operands}}
  %r = kernel.fma %v, %v : f32
  kernel.yield
}

// -----

kernel.func @no_result(%v: f32) {
  // expected-error @below {{1 result}}
  kernel.neg %v
  kernel.yield
}

// -----

kernel.func @division_of_integers(%n: i32) {
  // expected-error @below {{must be a float, not i32}}
  %r = kernel.div %n, %n : i32
  kernel.yield
}

// -----

kernel.func @function_of_an_integer(%n: i32) {
  // expected-error @below {{must be a float, not i32}}
  %r = kernel.sin %n : i32
  kernel.yield
}

// -----

kernel.func @sum_of_booleans(%c: i1) {
  // expected-error @below {{not i1}}
  %r = kernel.add %c, %c : i1
  kernel.yield
}

// -----

kernel.func @bits_of_a_float(%v: f32) {
  // expected-error @below {{not f32}}
  %r = kernel.and %v, %v : f32
  kernel.yield
}

// -----

kernel.func @shift_of_a_boolean(%c: i1) {
  // expected-error @below {{not i1}}
  %r = kernel.shl %c, %c : i1
  kernel.yield
}

// -----

kernel.func @range_of_floats(%v: f32) {
  // expected-error @below {{not f32}}
  %r = kernel.in_range %v, %v : i1
  kernel.yield
}

// -----

kernel.func @comparison_result(%v: f32) {
  // expected-error @below {{the result must be (i1), not (f32)}}
  %r = kernel.eq %v, %v : f32
  kernel.yield
}

// -----

kernel.func @select_condition(%n: i32) {
  // expected-error @below {{the condition must be a boolean}}
  %r = kernel.select %n, %n, %n : i32
  kernel.yield
}

// -----

kernel.func @select_choices(%c: i1, %n: i32, %v: f32) {
  // expected-error @below {{the choices must be (f32, f32)}}
  %r = kernel.select %c, %n, %v : f32
  kernel.yield
}

// -----

kernel.func @select_of_arrays(%x: !kernel.array<f32[?], [4]>, %c: i1) {
  // expected-error @below {{the result must be a float}}
  %r = kernel.select %c, %x, %x : !kernel.array<f32[?], [4]>
  kernel.yield
}

// -----

kernel.func @convert_lanes(%v: f32) attributes {stage = #kernel.stage<simd>} {
  // expected-error @below {{the lanes must match}}
  %r = kernel.convert %v : vector<4xf32>
  kernel.yield
}

// -----

kernel.func @bit_cast_widths(%v: f32) {
  // expected-error @below {{the widths must be equal}}
  %r = kernel.bit_cast %v : i64
  kernel.yield
}

// -----

kernel.func @load_from_a_scalar(%i: i32) {
  // expected-error @below {{the first operand must be an array}}
  %r = kernel.load %i[%i] : f32
  kernel.yield
}

// -----

kernel.func @too_few_indices(%x: !kernel.array<f32[?], [4]>) {
  // expected-error @below {{0 indices do not suit}}
  %r = kernel.load %x[] : f32
  kernel.yield
}

// -----

kernel.func @too_many_indices(%x: !kernel.array<f32[?], [4]>, %i: i32) {
  // expected-error @below {{2 indices do not suit}}
  %r = kernel.load %x[%i, %i] : f32
  kernel.yield
}

// -----

kernel.func @float_index(%x: !kernel.array<f32[?], [4]>, %v: f32) {
  // expected-error @below {{an index must be a signed integer}}
  %r = kernel.load %x[%v] : f32
  kernel.yield
}

// -----

kernel.func @load_of_part_of_a_block(%x: !kernel.array<f32[?, 2], [8, 4]>, %i: i32) {
  // expected-error @below {{it moves 2 numbers, not 1}}
  %r = kernel.load %x[%i] : f32
  kernel.yield
}

// -----

kernel.func @load_with_a_value(%x: !kernel.array<f32[?], [4]>, %i: i32) {
  // expected-error @below {{the values must be ()}}
  %r = kernel.load %x[%i], %i : f32
  kernel.yield
}

// -----

kernel.func @load_without_operands() {
  // expected-error @below {{the first operand must be an array}}
  %r = "kernel.load"() {index_count = 0} : () -> f32
  kernel.yield
}

// -----

kernel.func @index_count(%x: !kernel.array<f32[?], [4]>) {
  // expected-error @below {{1 indices do not suit}}
  %r = "kernel.load"(%x) {index_count = 1} : (!kernel.array<f32[?], [4]>) -> f32
  kernel.yield
}

// -----

kernel.func @store_type(%x: !kernel.array<f32[?], [4]>, %i: i32) {
  // expected-error @below {{the values must be (f32), not (i32)}}
  kernel.store %x[%i], %i
  kernel.yield
}

// -----

kernel.func @store_nothing(%x: !kernel.array<f32[?], [4]>, %i: i32) {
  // expected-error @below {{it moves 1 numbers, not 0}}
  kernel.store %x[%i]
  kernel.yield
}

// -----

kernel.func @locks_of_floats(%x: !kernel.array<f32[], []>, %v: f32) {
  // expected-error @below {{it needs an array of ui32 of its shape}}
  kernel.compare_and_store %x[], %v, %x, %v, %x {compare = "bits"}
  kernel.yield
}

// -----

kernel.func @unknown_comparison(%x: !kernel.array<f32[], []>, %v: f32) {
  // expected-error @below {{it must compare "bits" or "values"}}
  kernel.mark_winner %x[], %v {compare = "roughly"}
  kernel.yield
}

// -----

kernel.func @mark_of_a_block(%x: !kernel.array<f32[?, 2], [8, 4]>, %i: i32, %v: f32) {
  // expected-error @below {{it takes one scalar}}
  kernel.mark_winner %x[%i], %v, %v {compare = "bits"}
  kernel.yield
}

// -----

kernel.func @accumulate_booleans(%x: !kernel.array<i1[], []>, %c: i1) {
  // expected-error @below {{not i1}}
  kernel.accumulate %x[], %c
  kernel.yield
}

// -----

kernel.func @accumulate_plan(%x: !kernel.array<f32[?], [4]>, %i: i32, %v: f32) {
  // expected-error @below {{the plan must be one of}}
  kernel.accumulate %x[%i], %v {plan = #kernel.plan<fast>}
  kernel.yield
}

// -----

kernel.func @atomic_kind(%x: !kernel.array<f32[?], [4]>, %i: i32, %v: f32) {
  // expected-error @below {{the kind must be one of}}
  %r = kernel.atomic %x[%i], %v {kind = "mul"} : f32
  kernel.yield
}

// -----

kernel.func @atomic_without_a_kind(%x: !kernel.array<f32[?], [4]>, %i: i32, %v: f32) {
  // expected-error @below {{kind}}
  %r = kernel.atomic %x[%i], %v : f32
  kernel.yield
}

// -----

kernel.func @atomic_bits_of_a_float(%x: !kernel.array<f32[?], [4]>, %i: i32, %v: f32) {
  // expected-error @below {{not f32}}
  %r = kernel.atomic %x[%i], %v {kind = "or"} : f32
  kernel.yield
}

// -----

kernel.func @cas_with_one_value(%x: !kernel.array<f32[?], [4]>, %i: i32, %v: f32) {
  // expected-error @below {{the values must be (f32, f32)}}
  %r = kernel.atomic %x[%i], %v {kind = "cas"} : f32
  kernel.yield
}

// -----

kernel.func @dim_axis(%x: !kernel.array<f32[?], [4]>) {
  // expected-error @below {{the array has no such axis}}
  %r = kernel.dim %x {axis = 1} : i32
  kernel.yield
}

// -----

kernel.func @dim_axis_as_text(%x: !kernel.array<f32[?], [4]>) {
  // expected-error @below {{integer}}
  %r = kernel.dim %x {axis = "0"} : i32
  kernel.yield
}

// -----

kernel.func @address_type(%x: !kernel.array<f32[?], [4]>, %i: i32) attributes {stage = #kernel.stage<addressed>} {
  // expected-error @below {{the result must be i64}}
  %r = kernel.address %x[%i] : i32
  kernel.yield
}

// -----

kernel.func @address_that_is_no_number(%x: !kernel.array<f32[?], [4]>, %i: i32) attributes {stage = #kernel.stage<addressed>} {
  // expected-error @below {{the result must be i64}}
  %r = kernel.address %x[%i] : index
  kernel.yield
}

// -----

kernel.func @scratch_of_a_scalar(%i: i32) attributes {stage = #kernel.stage<addressed>} {
  // expected-error @below {{kernel.array}}
  %present, %origin = kernel.scratch %i : i1, i64
  kernel.yield
}

// -----

kernel.func @local_type() {
  // expected-error @below {{kernel.local}}
  %r = kernel.local : f32
  kernel.yield
}

// -----

kernel.func @empty_local() {
  // expected-error @below {{from 1 to 1048576}}
  %r = kernel.local : !kernel.local<f32, 0>
  kernel.yield
}

// -----

kernel.func @get_type(%i: i32) {
  %stack = kernel.local : !kernel.local<f32, 4>
  // expected-error @below {{the result must be (f32)}}
  %r = kernel.get %stack, %i : f64
  kernel.yield
}

// -----

kernel.func @set_type(%i: i32) {
  %stack = kernel.local : !kernel.local<f32, 4>
  // expected-error @below {{the value must be (f32)}}
  kernel.set %stack, %i, %i
  kernel.yield
}

// -----

kernel.func @thread_axis() attributes {rank = 2} {
  // expected-error @below {{the launch has no such axis}}
  %r = kernel.thread_id {axis = 2} : i32
  kernel.yield
}

// -----

kernel.func @launch_axis() {
  // expected-error @below {{the launch has no such axis}}
  %r = kernel.launch_dim {axis = -1} : i32
  kernel.yield
}

// -----

kernel.func @bound_of_a_float(%v: f32) {
  // expected-error @below {{not f32}}
  %r = kernel.common_bound %v : f32
  kernel.yield
}

// -----

kernel.func @check_error(%c: i1) {
  // expected-error @below {{the error must be bounds, kernel, gradient or residuals}}
  kernel.check %c {error = "oops", message = ""}
  kernel.yield
}

// -----

kernel.func @check_condition(%n: i32) {
  // expected-error @below {{i1}}
  kernel.check %n {error = "kernel", message = ""}
  kernel.yield
}

// -----

kernel.func @check_fields(%c: i1) {
  // expected-error @below {{the message needs one}}
  kernel.check %c, %c {error = "kernel", message = ""}
  kernel.yield
}

// -----

kernel.func @print_format() {
  // expected-error @below {{the message is not a format}}
  kernel.print {message = "{"}
  kernel.yield
}

// -----

kernel.func @print_named_field(%n: i32) {
  // expected-error @below {{the message needs one}}
  kernel.print %n {message = "{0.real}"}
  kernel.yield
}

// -----

kernel.func @print_of_an_array(%x: !kernel.array<f32[?], [4]>) {
  // expected-error @below {{it reports only scalars}}
  kernel.print %x {message = "{}"}
  kernel.yield
}

// -----

kernel.func @if_condition(%n: i32) {
  // expected-error @below {{i1}}
  kernel.if %n { kernel.yield }
  kernel.yield
}

// -----

kernel.func @if_without_else(%c: i1) {
  // expected-error @below {{what each branch yields must be (i1), not ()}}
  %r = kernel.if %c : i1 { kernel.yield %c }
  kernel.yield
}

// -----

kernel.func @if_without_yield(%c: i1) {
  // expected-error @below {{each branch must end with kernel.yield}}
  kernel.if %c { %r = kernel.not %c : i1 }
  kernel.yield
}

// -----

kernel.func @loop_count(%v: f32, %c: i1) {
  // expected-error @below {{the count must be a signed integer}}
  kernel.loop %j < %v { kernel.yield %c }
  kernel.yield
}

// -----

kernel.func @loop_without_go(%n: i32) {
  // expected-error @below {{the first value that the body yields must be (i1)}}
  kernel.loop %j < %n { kernel.yield }
  kernel.yield
}

// -----

kernel.func @loop_changes_a_type(%n: i32, %c: i1) {
  // expected-error @below {{what the body yields must be (i1, i32), not (i1, i1)}}
  %r = kernel.loop %j < %n (%s = %n) { kernel.yield %c, %c }
  kernel.yield
}

// -----

kernel.func @loop_carries_an_array(%x: !kernel.array<f32[?], [4]>, %n: i32, %c: i1) {
  // expected-error @below {{a result must be a float}}
  %r = kernel.loop %j < %n (%s = %x) { kernel.yield %c, %s }
  kernel.yield
}

// -----

kernel.func @early_yield() {
  // expected-error @below {{it must be the last op of its block}}
  kernel.yield
  kernel.yield
}

// -----

kernel.func @nested_function() {
  // expected-error @below {{it cannot stand inside a function}}
  kernel.func @inner() { kernel.yield }
  kernel.yield
}

// -----

kernel.func @use_before_definition() {
  // expected-error @below {{%b is used where it is not defined}}
  %a = kernel.neg %b : i32
  %b = kernel.constant 1 : i32
  kernel.yield
}

// -----

kernel.func @use_of_itself() {
  // expected-error @below {{operand 0 is not defined on every path}}
  %a = "kernel.neg"(%a) : (i32) -> i32
  kernel.yield
}

// -----

kernel.func @use_outside_a_branch(%c: i1) {
  kernel.if %c {
    %inner = kernel.not %c : i1
    kernel.yield
  }
  // expected-error @below {{%inner is used where it is not defined}}
  %r = kernel.not %inner : i1
  kernel.yield
}

// -----

kernel.func @loop_uses_its_result(%n: i32, %c: i1) {
  %r = kernel.loop %j < %n (%s = %n) {
    // expected-error @below {{operand 1 is not defined on every path}}
    "kernel.yield"(%c, %r) : (i1, i32) -> ()
  }
  kernel.yield
}

// -----

kernel.func @defined_on_one_path(%c: i1) attributes {stage = #kernel.stage<cpu_worker>} {
  machine.branch_if %c [^left, ^join]
^left:
  %a = kernel.not %c : i1
  machine.jump [^join]
^join:
  // expected-error @below {{operand 0 is not defined on every path}}
  %b = kernel.not %a : i1
  machine.return
}

// -----

// expected-error @below {{the rank of a launch must be from 1 to 16}}
kernel.func @rank() attributes {rank = 17} { kernel.yield }

// -----

// expected-error @below {{the rank of a launch must be from 1 to 4}}
kernel.func @lowered_rank() attributes {rank = 5, stage = #kernel.stage<addressed>} { kernel.yield }

// -----

// expected-error @below {{integer}}
kernel.func @rank_as_text() attributes {rank = "one"} { kernel.yield }

// -----

// expected-error @below {{an argument that is not an array must be}}
kernel.func @vector_argument(%v: vector<4xf32>) { kernel.yield }

// -----

// expected-error @below {{one name per argument}}
kernel.func @names(%v: f32) attributes {names = ["v", "w"]} { kernel.yield }

// -----

// expected-error @below {{one name per argument}}
kernel.func @no_names(%v: f32) attributes {names = []} { kernel.yield }

// -----

// expected-error @below {{one alias group per array}}
kernel.func @alias_count(%x: !kernel.array<f32[?], [4]>) attributes {aliases = [0, 0]} { kernel.yield }

// -----

// expected-error @below {{an alias group is named by its first array}}
kernel.func @alias_order(%x: !kernel.array<f32[?], [4]>) attributes {aliases = [1]} { kernel.yield }

// -----

// expected-error @below {{there is no array 1}}
kernel.func @active(%x: !kernel.array<f32[?], [4]>) attributes {active = [1]} { kernel.yield }

// -----

// expected-error @below {{there is no array -1}}
kernel.func @seeded(%x: !kernel.array<f32[?], [4]>) attributes {seeded = [-1]} { kernel.yield }

// -----

// expected-error @below {{the role must be one of shadow, tangent}}
kernel.func @extra_role(%x: !kernel.array<f32[?], [4]>) attributes {extras = [#kernel.extra<ghost 0>]} { kernel.yield }

// -----

// expected-error @below {{the shadow of an array must have its shape}}
kernel.func @extra_shape(%x: !kernel.array<f32[?], [4]>, %d: !kernel.array<f32[], []>) attributes {extras = [#kernel.extra<shadow 0>]} { kernel.yield }

// -----

// expected-error @below {{the number of lanes must be a power of two}}
kernel.func @lanes() attributes {lanes = 3, stage = #kernel.stage<simd>} { kernel.yield }

// -----

// expected-error @below {{the stage must be one of thread, addressed}}
kernel.func @stage() attributes {stage = #kernel.stage<tpu>} { kernel.yield }

// -----

// expected-error @below {{it has more extras than arrays}}
kernel.func @extras() attributes {extras = [#kernel.extra<slot 0>]} { kernel.yield }

// -----

// expected-error @below {{it has no lanes at stage thread}}
kernel.func @early_lanes() attributes {lanes = 4} { kernel.yield }

// -----

// expected-error @below {{it cannot be folded at stage cuda_thread}}
kernel.func @folded() attributes {rank = 2, folded, stage = #kernel.stage<cuda_thread>} { kernel.yield }

// -----

kernel.func @too_early(%a: i64) {
  // expected-error @below {{invalid machine.load: it is not legal at stage thread}}
  %v = machine.load %a : f32
  kernel.yield
}

// -----

kernel.func @too_late(%x: !kernel.array<f32[], []>) attributes {stage = #kernel.stage<addressed>} {
  // expected-error @below {{invalid kernel.load: it is not legal at stage addressed}}
  %v = kernel.load %x[] : f32
  kernel.yield
}

// -----

kernel.func @other_target(%a: i64, %v: f32) attributes {stage = #kernel.stage<cuda_thread>} {
  // expected-error @below {{it is not legal at stage cuda_thread}}
  machine.buffered_add %a, %v, %a
  kernel.yield
}

// -----

kernel.func @vector_in_a_thread() {
  // expected-error @below {{vectors are not legal at stage thread}}
  %v = kernel.constant 1.0 : vector<4xf32>
  kernel.yield
}

// -----

// expected-error @below {{what the body yields must be ()}}
kernel.func @returns_a_value(%v: f32) { kernel.yield %v }

// -----

// expected-error @below {{the body must end with kernel.yield}}
kernel.func @no_terminator(%v: f32) { %r = kernel.neg %v : f32 }

// -----

// expected-error @below {{one stride for each axis}}
kernel.func @strides(%x: !kernel.array<f32[?], []>) { kernel.yield }

// -----

// expected-error @below {{static extents must be positive, and follow}}
kernel.func @extents(%x: !kernel.array<f32[3, ?], [4, 12]>) { kernel.yield }

// -----

// expected-error @below {{only functions may stand at the top of a module}}
%r = kernel.constant 1 : i32
