; The thread pool. See pool.py for what a job is.
;
; One job runs at a time. Its caller publishes it by storing @door, works on it, closes the door, and
; waits for the helpers that came in. A helper that is slow to wake misses the job and delays nobody.
;
;   @door = (number of the job << 32) | seats still free
;
; A helper reads the job only after it has taken a seat, and the caller cannot move on until that
; helper has left, so the job's fields need no other protection.
;
; A thread has the same share of each job, and every other job runs backward. So each core starts a launch
; on the memory that it touched last, which is still in its cache.
;
; A caller with too little stack left for its job starts a thread to take its place, and waits for that.

; What the participants of a job share. It lies on the caller's stack.
;   0     nonzero once Python has raised, so that all should stop
;   1     when signals were last checked, in ns
;   2..4  the exception's type, value and traceback, under the GIL
%State = type { i64, i64, ptr, ptr, ptr }

; What one participant has to itself. A job knows only the first four fields.
;   0, 1  @take and @report
;   2, 3  @contribute and the %Ledger for it, of ledger.ll
;   4     the %State
;   5, 6  the cursors and their number
;   7     nonzero if chunks are taken from last to first
;   8, 9  the share that it is taking from, and how many shares it has not yet found empty
%Seat = type { ptr, ptr, ptr, ptr, ptr, ptr, i64, i64, i64, i64 }

; The arguments of @run for a thread that takes the caller's place, then its result, and 1 once it has that.
%Errand = type { ptr, ptr, ptr, i64, i64, i64 }

; How many chunks have been taken of one worker's share. Cores fetch cache lines in pairs.
%Cursor = type [16 x i64]

@door = internal global i64 0, align 128
@left = internal global i64 0, align 128  ; helpers that have finished the job
@failed = internal global i32 0
@busy = internal global i32 0, align 128
@cursors = internal global [1024 x %Cursor] zeroinitializer, align 128
@function = internal global ptr null
@arguments = internal global ptr null
@state = internal global ptr null
@workers = internal global i64 0
@main.thread = internal global i64 0
@pool_limit = global i64 0  ; what @ask.limit last gave, or 0
@ask.limit = internal global ptr null
@ask.floor = internal global ptr null
@floor.key = internal global i64 0  ; of each thread's copy of what @ask.floor gave
@no.thread = internal constant [64 x i8] c"this thread's stack is too small, and no other could be started\00"
@descriptor.name = internal global ptr null
@descriptor.text = internal constant [11 x i8] c"descriptor\00"
@report.format = internal constant [3 x i8] c"LK\00"
@started = internal global i64 0
@sleepers = internal global i64 0
; Larger than pthread_mutex_t and pthread_cond_t on any platform.
@mutex = internal global [128 x i8] zeroinitializer, align 128
@wakeup = internal global [128 x i8] zeroinitializer, align 128

declare i32 @pthread_attr_init(ptr)
declare i32 @pthread_attr_setstacksize(ptr, i64)
declare i32 @pthread_attr_destroy(ptr)
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_join(i64, ptr)
declare i32 @pthread_key_create(ptr, ptr)
declare i64 @pthread_getspecific(i64)
declare i32 @pthread_setspecific(i64, i64)
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_signal(ptr)
declare i32 @pthread_cond_broadcast(ptr)
declare i32 @sched_yield()
declare i32 @usleep(i32)
declare i64 @pthread_self()
declare i32 @clock_gettime(i32, ptr)
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare i32 @PyGILState_Ensure()
declare void @PyGILState_Release(i32)
declare i32 @PyErr_CheckSignals()
declare void @PyErr_Fetch(ptr, ptr, ptr)
declare void @PyErr_Restore(ptr, ptr, ptr)
declare void @PyErr_Clear()
declare void @PyErr_SetString(ptr, ptr)
@PyExc_MemoryError = external global ptr
declare ptr @PyObject_CallFunction(ptr, ptr, ...)
declare ptr @PyCFunction_NewEx(ptr, ptr, ptr)
declare ptr @PyBytes_AsString(ptr)
declare ptr @PyLong_FromLongLong(i64)
declare i64 @PyLong_AsLongLong(ptr)
declare ptr @PyObject_CallNoArgs(ptr)
declare ptr @PyObject_GetAttr(ptr, ptr)
declare ptr @PyUnicode_InternFromString(ptr)
declare i64 @PySequence_Size(ptr)
declare ptr @PySequence_GetItem(ptr, i64)
declare void @PyBytes_Concat(ptr, ptr)
declare void @PyBytes_ConcatAndDel(ptr, ptr)
declare void @Py_IncRef(ptr)
declare void @Py_DecRef(ptr)
declare ptr @memset(ptr, i32, i64)
declare ptr @memcpy(ptr, ptr, i64)

; Start with no threads. Called once after loading, and in a forked child, which inherits none.
define void @pool_reset(i64 %main.thread) nounwind {
  store i64 %main.thread, ptr @main.thread
  store i64 0, ptr @pool_limit
  store i64 0, ptr @door
  store i32 0, ptr @busy
  store i64 0, ptr @started
  store i64 0, ptr @sleepers
  call i32 @pthread_mutex_init(ptr @mutex, ptr null)
  call i32 @pthread_cond_init(ptr @wakeup, ptr null)
  ret void
}

; Python calls a built-in function several times as fast as one of ctypes.
@submit.name = internal constant [7 x i8] c"submit\00"
@submit.method = internal global { ptr, ptr, i32, ptr } { ptr @submit.name, ptr @submit, i32 8, ptr null }  ; METH_O
@launch.method = internal global { ptr, ptr, i32, ptr } { ptr @submit.name, ptr @launch, i32 128, ptr null }  ; METH_FASTCALL

; Gives @submit. It takes two Python functions: for the most threads that a launch may use, and for the lowest
; address of the calling thread's stack.
define ptr @pool_submitter(ptr %ask.limit, ptr %ask.floor) nounwind {
  call i32 @pthread_key_create(ptr @floor.key, ptr null)
  call void @Py_IncRef(ptr %ask.floor)
  store ptr %ask.floor, ptr @ask.floor
  call void @Py_IncRef(ptr %ask.limit)
  store ptr %ask.limit, ptr @ask.limit
  %name = call ptr @PyUnicode_InternFromString(ptr @descriptor.text)
  store ptr %name, ptr @descriptor.name
  %function = call ptr @PyCFunction_NewEx(ptr @submit.method, ptr null, ptr null)
  ret ptr %function
}

; Gives @launch for one header. The function keeps %owner alive.
define ptr @pool_launcher(ptr %header, ptr %owner) nounwind {
  %function = call ptr @PyCFunction_NewEx(ptr @launch.method, ptr %header, ptr %owner)
  ret ptr %function
}

; launch(views, scalars, ...) submits the header, each view's descriptor and the scalars, on no more threads
; than the limit. Concatenation passes a null on, so an error need be looked for only at the end.
define internal ptr @launch(ptr %header, ptr %given, i64 %given.count) nounwind {
entry:
  %joined = alloca ptr
  %views = load ptr, ptr %given
  %scalars.at = getelementptr ptr, ptr %given, i64 1
  %scalars = load ptr, ptr %scalars.at
  %count = call i64 @PySequence_Size(ptr %views)
  %known = load i64, ptr @pool_limit
  %unknown = icmp eq i64 %known, 0
  br i1 %unknown, label %ask, label %begin

ask:
  %asker = load ptr, ptr @ask.limit
  %answer = call ptr @PyObject_CallNoArgs(ptr %asker)
  %refused = icmp eq ptr %answer, null
  br i1 %refused, label %fail, label %note

note:
  %told = call i64 @PyLong_AsLongLong(ptr %answer)
  call void @Py_DecRef(ptr %answer)
  store i64 %told, ptr @pool_limit
  br label %begin

begin:
  %limit = phi i64 [ %known, %entry ], [ %told, %note ]
  call void @Py_IncRef(ptr %header)
  store ptr %header, ptr %joined
  br label %test

test:
  %n = phi i64 [ 0, %begin ], [ %next, %append ]
  %more = icmp slt i64 %n, %count
  br i1 %more, label %append, label %end

append:
  %view = call ptr @PySequence_GetItem(ptr %views, i64 %n)
  %name = load ptr, ptr @descriptor.name
  %descriptor = call ptr @PyObject_GetAttr(ptr %view, ptr %name)
  call void @Py_DecRef(ptr %view)
  call void @PyBytes_ConcatAndDel(ptr %joined, ptr %descriptor)
  %next = add i64 %n, 1
  br label %test

end:
  call void @PyBytes_Concat(ptr %joined, ptr %scalars)
  %bytes = load ptr, ptr %joined
  %failed = icmp eq ptr %bytes, null
  br i1 %failed, label %fail, label %go

go:
  %result = call ptr @submit.within(ptr %bytes, i64 %limit)
  call void @Py_DecRef(ptr %bytes)
  ret ptr %result

fail:
  ret ptr null
}

; It takes one bytes object: the job's function, its workers, the stack that it needs, and then its arguments.
define internal ptr @submit(ptr %module, ptr %bytes) nounwind {
  %result = call ptr @submit.within(ptr %bytes, i64 1024)
  ret ptr %result
}

define internal ptr @submit.within(ptr %bytes, i64 %limit) nounwind {
entry:
  %job = call ptr @PyBytes_AsString(ptr %bytes)
  %state = alloca %State, align 64
  store %State zeroinitializer, ptr %state
  %function = load ptr, ptr %job
  %wanted.at = getelementptr i64, ptr %job, i64 1
  %wanted = load i64, ptr %wanted.at
  %workers = call i64 @llvm.smin.i64(i64 %wanted, i64 %limit)
  %needed.at = getelementptr i64, ptr %job, i64 2
  %needed = load i64, ptr %needed.at
  %arguments = getelementptr i64, ptr %job, i64 3
  %floor = call i64 @stack.floor()
  %unknown = icmp eq i64 %floor, 0
  br i1 %unknown, label %fail, label %measure

measure:
  %top = ptrtoint ptr %state to i64
  %room = sub i64 %top, %floor
  %fits = icmp sge i64 %room, %needed
  %thread = call ptr @PyEval_SaveThread()
  br i1 %fits, label %here, label %elsewhere

here:
  %ours = call i64 @run(ptr %function, ptr %arguments, ptr %state, i64 %workers)
  br label %back

elsewhere:
  %theirs = call i64 @run.elsewhere(ptr %function, ptr %arguments, ptr %state, i64 %workers)
  br label %back

back:
  %result = phi i64 [ %ours, %here ], [ %theirs, %elsewhere ]
  call void @PyEval_RestoreThread(ptr %thread)
  %ran = icmp ne i64 %result, 0
  br i1 %ran, label %finished, label %refuse

refuse:
  %error = load ptr, ptr @PyExc_MemoryError
  call void @PyErr_SetString(ptr %error, ptr @no.thread)
  br label %fail

fail:
  ret ptr null

finished:
  %raised = call i1 @must.stop(ptr %state)
  br i1 %raised, label %raise, label %done

raise:
  %exception.at = getelementptr %State, ptr %state, i64 0, i32 2
  %exception = load { ptr, ptr, ptr }, ptr %exception.at
  %type = extractvalue { ptr, ptr, ptr } %exception, 0
  %value = extractvalue { ptr, ptr, ptr } %exception, 1
  %traceback = extractvalue { ptr, ptr, ptr } %exception, 2
  call void @PyErr_Restore(ptr %type, ptr %value, ptr %traceback)
  ret ptr null

done:
  %number = call ptr @PyLong_FromLongLong(i64 %result)
  ret ptr %number
}

; The lowest address of this thread's stack, or 0 if Python has raised. Each thread asks only once.
define internal i64 @stack.floor() nounwind {
entry:
  %key = load i64, ptr @floor.key
  %known = call i64 @pthread_getspecific(i64 %key)
  %unknown = icmp eq i64 %known, 0
  br i1 %unknown, label %ask, label %done

ask:
  %asker = load ptr, ptr @ask.floor
  %answer = call ptr @PyObject_CallNoArgs(ptr %asker)
  %refused = icmp eq ptr %answer, null
  br i1 %refused, label %done, label %note

note:
  %told = call i64 @PyLong_AsLongLong(ptr %answer)
  call void @Py_DecRef(ptr %answer)
  call i32 @pthread_setspecific(i64 %key, i64 %told)
  ret i64 %told

done:
  ret i64 %known
}

; As @run, in a new thread. The result is 0 if the system refuses one.
define internal i64 @run.elsewhere(ptr %function, ptr %arguments, ptr %state, i64 %workers) nounwind {
entry:
  %errand = alloca %Errand
  %0 = insertvalue %Errand zeroinitializer, ptr %function, 0
  %1 = insertvalue %Errand %0, ptr %arguments, 1
  %2 = insertvalue %Errand %1, ptr %state, 2
  %3 = insertvalue %Errand %2, i64 %workers, 3
  store %Errand %3, ptr %errand
  %thread = call i64 @spawn(ptr @run.errand, ptr %errand)
  %refused = icmp eq i64 %thread, 0
  br i1 %refused, label %fail, label %wait

wait:
  %finished.at = getelementptr %Errand, ptr %errand, i64 0, i32 5
  call void @await(ptr %state, ptr %finished.at, i64 1)
  call i32 @pthread_join(i64 %thread, ptr null)
  %result.at = getelementptr %Errand, ptr %errand, i64 0, i32 4
  %result = load i64, ptr %result.at
  ret i64 %result

fail:
  ret i64 0
}

define internal ptr @run.errand(ptr %errand) nounwind {
  %fields = load %Errand, ptr %errand
  %function = extractvalue %Errand %fields, 0
  %arguments = extractvalue %Errand %fields, 1
  %state = extractvalue %Errand %fields, 2
  %workers = extractvalue %Errand %fields, 3
  %result = call i64 @run(ptr %function, ptr %arguments, ptr %state, i64 %workers)
  %result.at = getelementptr %Errand, ptr %errand, i64 0, i32 4
  store i64 %result, ptr %result.at
  %finished.at = getelementptr %Errand, ptr %errand, i64 0, i32 5
  store atomic i64 1, ptr %finished.at release, align 8
  ret ptr null
}

; The next of %count chunks, or -1. Each worker has a share of them, and then helps with the others' shares.
define internal i64 @take(ptr %seat, i64 %count) nounwind {
entry:
  %fields = load %Seat, ptr %seat
  %cursors = extractvalue %Seat %fields, 5
  %shares = extractvalue %Seat %fields, 6
  %direction = extractvalue %Seat %fields, 7
  %share.at = getelementptr %Seat, ptr %seat, i64 0, i32 8
  %untried.at = getelementptr %Seat, ptr %seat, i64 0, i32 9
  br label %test

test:
  %share = load i64, ptr %share.at
  %untried = load i64, ptr %untried.at
  %none = icmp eq i64 %untried, 0
  br i1 %none, label %finished, label %try

try:
  %following = add i64 %share, 1
  %low = mul i64 %share, %count
  %high = add i64 %low, %count
  %first = udiv i64 %low, %shares
  %end = udiv i64 %high, %shares
  %cursor = getelementptr %Cursor, ptr %cursors, i64 %share
  %taken = atomicrmw add ptr %cursor, i64 1 monotonic
  %rising = add i64 %first, %taken
  %found = icmp slt i64 %rising, %end
  br i1 %found, label %give, label %move

give:
  %beyond = sub i64 %end, %taken
  %falling = sub i64 %beyond, 1
  %rises = icmp eq i64 %direction, 0
  %chunk = select i1 %rises, i64 %rising, i64 %falling
  ret i64 %chunk

move:
  %wraps = icmp eq i64 %following, %shares
  %neighbour = select i1 %wraps, i64 0, i64 %following
  %fewer = sub i64 %untried, 1
  store i64 %neighbour, ptr %share.at
  store i64 %fewer, ptr %untried.at
  br label %test

finished:
  ret i64 -1
}

; Run a job as one of its participants, starting with the share %home, in the default floating-point
; environment.
define internal i32 @participate(ptr %function, ptr %arguments, ptr %state, ptr %cursors, i64 %direction,
                                 i64 %home, i64 %worker, i64 %workers) nounwind {
  %seat = alloca %Seat
  %ledger = alloca %Ledger
  %blank = insertvalue %Ledger zeroinitializer, i64 %workers, 3
  store %Ledger %blank, ptr %ledger
  %1 = insertvalue %Seat zeroinitializer, ptr @take, 0
  %2 = insertvalue %Seat %1, ptr @report, 1
  %3 = insertvalue %Seat %2, ptr @contribute, 2
  %4 = insertvalue %Seat %3, ptr %ledger, 3
  %5 = insertvalue %Seat %4, ptr %state, 4
  %6 = insertvalue %Seat %5, ptr %cursors, 5
  %7 = insertvalue %Seat %6, i64 %workers, 6
  %8 = insertvalue %Seat %7, i64 %direction, 7
  %9 = insertvalue %Seat %8, i64 %home, 8
  %10 = insertvalue %Seat %9, i64 %workers, 9
  store %Seat %10, ptr %seat
  %environment = call i64 @enter.environment()
  %status = call i32 %function(ptr %arguments, ptr %seat, i64 %worker, i64 %workers)
  call void @settle(ptr %ledger)
  call void @leave.environment(i64 %environment)
  ret i32 %status
}

; A job's way to Python. It calls reporter(site, words), or for a negative site only lets signals in.
; The result is nonzero if the job should stop.
define internal i32 @report(ptr %seat, ptr %reporter, i64 %site, i64 %words) nounwind {
entry:
  %state.at = getelementptr %Seat, ptr %seat, i64 0, i32 4
  %state = load ptr, ptr %state.at
  %polls = icmp slt i64 %site, 0
  br i1 %polls, label %poll, label %report

poll:
  call void @check.signals(ptr %state)
  br label %done

report:
  %gil = call i32 @PyGILState_Ensure()
  %result = call ptr (ptr, ptr, ...) @PyObject_CallFunction(ptr %reporter, ptr @report.format, i64 %site, i64 %words)
  %failed = icmp eq ptr %result, null
  call void @Py_DecRef(ptr %result)
  call void @leave.python(ptr %state, i1 %failed, i32 %gil)
  br label %done

done:
  %stops = call i1 @must.stop(ptr %state)
  %answer = zext i1 %stops to i32
  ret i32 %answer
}

; Run Python's signal handlers, which only its main thread can. Taking the GIL may mean a wait of some
; milliseconds, so this does it ten times a second at most.
define internal void @check.signals(ptr %state) nounwind {
entry:
  %time = alloca { i64, i64 }
  %self = call i64 @pthread_self()
  %main = load i64, ptr @main.thread
  %is.main = icmp eq i64 %self, %main
  br i1 %is.main, label %look, label %done

look:
  call i32 @clock_gettime(i32 0, ptr %time)
  %parts = load { i64, i64 }, ptr %time
  %seconds = extractvalue { i64, i64 } %parts, 0
  %fraction = extractvalue { i64, i64 } %parts, 1
  %whole = mul i64 %seconds, 1000000000
  %now = add i64 %whole, %fraction
  %last.at = getelementptr %State, ptr %state, i64 0, i32 1
  %last = load i64, ptr %last.at
  %since = sub i64 %now, %last
  %due = icmp ugt i64 %since, 100000000
  br i1 %due, label %note, label %done

note:
  store i64 %now, ptr %last.at
  %first = icmp eq i64 %last, 0
  br i1 %first, label %done, label %check

check:
  %gil = call i32 @PyGILState_Ensure()
  %status = call i32 @PyErr_CheckSignals()
  %failed = icmp ne i32 %status, 0
  call void @leave.python(ptr %state, i1 %failed, i32 %gil)
  br label %done

done:
  ret void
}

; Give the GIL back. If Python has %failed, the job keeps that exception unless it has an earlier one.
define internal void @leave.python(ptr %state, i1 %failed, i32 %gil) nounwind {
entry:
  br i1 %failed, label %stop, label %done

stop:
  %stop.at = getelementptr %State, ptr %state, i64 0, i32 0
  %before = atomicrmw xchg ptr %stop.at, i64 1 monotonic
  %first = icmp eq i64 %before, 0
  br i1 %first, label %keep, label %drop

keep:
  %type.at = getelementptr %State, ptr %state, i64 0, i32 2
  %value.at = getelementptr %State, ptr %state, i64 0, i32 3
  %traceback.at = getelementptr %State, ptr %state, i64 0, i32 4
  call void @PyErr_Fetch(ptr %type.at, ptr %value.at, ptr %traceback.at)
  br label %done

drop:
  call void @PyErr_Clear()
  br label %done

done:
  call void @PyGILState_Release(i32 %gil)
  ret void
}

define internal i1 @must.stop(ptr %state) nounwind {
  %stop.at = getelementptr %State, ptr %state, i64 0, i32 0
  %stop = load atomic i64, ptr %stop.at monotonic, align 8
  %stops = icmp ne i64 %stop, 0
  ret i1 %stops
}

; The job behind pool.move. It takes a target, a source and a size, and with no source it writes zeros.
define i32 @pool_move(ptr %arguments, ptr %seat, i64 %worker, i64 %workers) nounwind {
entry:
  %fields = load { ptr, ptr, i64 }, ptr %arguments, align 8
  %target = extractvalue { ptr, ptr, i64 } %fields, 0
  %source = extractvalue { ptr, ptr, i64 } %fields, 1
  %size = extractvalue { ptr, ptr, i64 } %fields, 2
  %zeros = icmp eq ptr %source, null
  %rounded = add i64 %size, 65535
  %chunks = lshr i64 %rounded, 16
  br label %take

take:
  %number = call i64 @take(ptr %seat, i64 %chunks)
  %any = icmp sge i64 %number, 0
  br i1 %any, label %chunk, label %done

chunk:
  %begin = shl i64 %number, 16
  %rest = sub i64 %size, %begin
  %length = call i64 @llvm.smin.i64(i64 %rest, i64 65536)
  %to = getelementptr i8, ptr %target, i64 %begin
  br i1 %zeros, label %clear, label %copy

clear:
  call ptr @memset(ptr %to, i32 0, i64 %length)
  br label %take

copy:
  %from = getelementptr i8, ptr %source, i64 %begin
  call ptr @memcpy(ptr %to, ptr %from, i64 %length)
  br label %take

done:
  ret i32 0
}

; Returns the number of participants, negated if any of them failed.
define internal i64 @run(ptr %function, ptr %arguments, ptr %state, i64 %workers) nounwind {
entry:
  %own.cursor = alloca i64
  %parallel = icmp sgt i64 %workers, 1
  br i1 %parallel, label %claim, label %alone

claim:
  %was.busy = atomicrmw xchg ptr @busy, i32 1 acquire
  %ours = icmp eq i32 %was.busy, 0
  br i1 %ours, label %rewind, label %alone

alone:
  store i64 0, ptr %own.cursor
  %own.status = call i32 @participate(ptr %function, ptr %arguments, ptr %state, ptr %own.cursor, i64 0,
                                      i64 0, i64 0, i64 1)
  %own.ok = icmp eq i32 %own.status, 0
  %own.result = select i1 %own.ok, i64 1, i64 -1
  ret i64 %own.result

rewind:
  %share = phi i64 [ 0, %claim ], [ %next, %rewind ]
  %cursor = getelementptr %Cursor, ptr @cursors, i64 %share
  store i64 0, ptr %cursor
  %next = add i64 %share, 1
  %rewound = icmp eq i64 %next, %workers
  br i1 %rewound, label %together, label %rewind

together:
  %seats = sub i64 %workers, 1
  store ptr %function, ptr @function
  store ptr %arguments, ptr @arguments
  store i64 %workers, ptr @workers
  store ptr %state, ptr @state
  store i64 0, ptr @left
  store i32 0, ptr @failed
  %previous = load atomic i64, ptr @door monotonic, align 8
  %closed = add i64 %previous, 4294967296
  %open = or i64 %closed, %seats
  store atomic i64 %open, ptr @door seq_cst, align 8
  call void @wake(i64 %seats)
  call void @start(i64 %seats)

  %direction = and i64 %open, 4294967296
  %status = call i32 @participate(ptr %function, ptr %arguments, ptr %state, ptr @cursors, i64 %direction,
                                  i64 0, i64 0, i64 %workers)

  %last = atomicrmw xchg ptr @door, i64 %closed seq_cst
  %helpers = sub i64 %open, %last
  call void @await(ptr %state, ptr @left, i64 %helpers)
  %their.status = load atomic i32, ptr @failed monotonic, align 4
  store atomic i32 0, ptr @busy release, align 4
  %any.status = or i32 %status, %their.status
  %ok = icmp eq i32 %any.status, 0
  %participants = add i64 %helpers, 1
  %negated = sub i64 0, %participants
  %result = select i1 %ok, i64 %participants, i64 %negated
  ret i64 %result
}

; Start a thread with a stack of 16 MiB, whatever the process's limit is. Gives it, or 0 if it was refused.
define internal i64 @spawn(ptr %routine, ptr %argument) nounwind {
  %attributes = alloca [128 x i8], align 16
  %thread.at = alloca i64
  call i32 @pthread_attr_init(ptr %attributes)
  call i32 @pthread_attr_setstacksize(ptr %attributes, i64 16777216)
  %error = call i32 @pthread_create(ptr %thread.at, ptr %attributes, ptr %routine, ptr %argument)
  call i32 @pthread_attr_destroy(ptr %attributes)
  %created = icmp eq i32 %error, 0
  %thread = load i64, ptr %thread.at
  %result = select i1 %created, i64 %thread, i64 0
  ret i64 %result
}

; Start helpers until there are %wanted. If the system refuses one, the job runs on fewer.
define internal void @start(i64 %wanted) nounwind {
entry:
  br label %test

test:
  %started = load i64, ptr @started
  %enough = icmp sge i64 %started, %wanted
  br i1 %enough, label %done, label %create

create:
  %more = add i64 %started, 1
  %number = inttoptr i64 %more to ptr
  %thread = call i64 @spawn(ptr @helper, ptr %number)
  %created = icmp ne i64 %thread, 0
  br i1 %created, label %count, label %done

count:
  store i64 %more, ptr @started
  br label %test

done:
  ret void
}

; Wake up to %wanted sleepers. The caller stores @door and then loads @sleepers, and a helper does
; the opposite, so at least one of them sees the other.
define internal void @wake(i64 %wanted) nounwind {
entry:
  %sleepers = load atomic i64, ptr @sleepers seq_cst, align 8
  %nobody = icmp eq i64 %sleepers, 0
  br i1 %nobody, label %done, label %lock

lock:
  ; Once we have held the mutex, each of those sleepers is either waiting or has seen the job.
  call i32 @pthread_mutex_lock(ptr @mutex)
  call i32 @pthread_mutex_unlock(ptr @mutex)
  %everybody = icmp sge i64 %wanted, %sleepers
  br i1 %everybody, label %all, label %one

all:
  call i32 @pthread_cond_broadcast(ptr @wakeup)
  br label %done

one:
  %remaining = phi i64 [ %wanted, %lock ], [ %fewer, %one ]
  call i32 @pthread_cond_signal(ptr @wakeup)
  %fewer = sub i64 %remaining, 1
  %finished = icmp eq i64 %fewer, 0
  br i1 %finished, label %done, label %one

done:
  ret void
}

; Wait until %counter shows that %helpers have left the job, which is usually soon.
define internal void @await(ptr %state, ptr %counter, i64 %helpers) nounwind {
entry:
  br label %test

test:
  %turns = phi i64 [ 0, %entry ], [ %next, %yield ], [ %turns, %nap ]
  %left = load atomic i64, ptr %counter acquire, align 8
  %all = icmp eq i64 %left, %helpers
  br i1 %all, label %done, label %wait

wait:
  %long = icmp eq i64 %turns, 8192
  br i1 %long, label %nap, label %yield

yield:
  call i32 @sched_yield()
  %next = add i64 %turns, 1
  br label %test

nap:
  call i32 @usleep(i32 50)
  call void @check.signals(ptr %state)
  br label %test

done:
  ret void
}

; A helper thread. Between jobs it spins for about as long as Python takes to reach the next launch,
; and then sleeps. The spin yields, or a helper on the caller's core would hold up the caller.
define internal ptr @helper(ptr %argument) nounwind {
entry:
  %number = ptrtoint ptr %argument to i64
  br label %idle

idle:
  %served = phi i64 [ -1, %entry ], [ %job, %work ], [ %served, %woken ]
  br label %look

look:
  %turns = phi i64 [ 0, %idle ], [ %turns, %enter ], [ %next, %yield ]
  %door = load atomic i64, ptr @door monotonic, align 8
  %job = lshr i64 %door, 32
  %seats = and i64 %door, 4294967295
  %is.open = icmp ne i64 %seats, 0
  %is.new = icmp ne i64 %job, %served
  %wanted = and i1 %is.open, %is.new
  br i1 %wanted, label %enter, label %wait

enter:
  %one.fewer = sub i64 %door, 1
  %attempt = cmpxchg ptr @door, i64 %door, i64 %one.fewer acquire monotonic
  %seated = extractvalue { i64, i1 } %attempt, 1
  br i1 %seated, label %work, label %look

work:
  %function = load ptr, ptr @function
  %arguments = load ptr, ptr @arguments
  %state = load ptr, ptr @state
  %workers = load i64, ptr @workers
  %worker = sub i64 %workers, %seats
  %has.home = icmp slt i64 %number, %workers
  %home = select i1 %has.home, i64 %number, i64 %worker
  %direction = and i64 %door, 4294967296
  %status = call i32 @participate(ptr %function, ptr %arguments, ptr %state, ptr @cursors, i64 %direction,
                                  i64 %home, i64 %worker, i64 %workers)
  atomicrmw or ptr @failed, i32 %status monotonic
  atomicrmw add ptr @left, i64 1 release
  br label %idle

wait:
  %tired = icmp eq i64 %turns, 512
  br i1 %tired, label %doze, label %yield

yield:
  call i32 @sched_yield()
  %next = add i64 %turns, 1
  br label %look

doze:
  call i32 @pthread_mutex_lock(ptr @mutex)
  atomicrmw add ptr @sleepers, i64 1 seq_cst
  %door.now = load atomic i64, ptr @door seq_cst, align 8
  %unchanged = icmp eq i64 %door.now, %door
  br i1 %unchanged, label %sleep, label %woken

sleep:
  call i32 @pthread_cond_wait(ptr @wakeup, ptr @mutex)
  br label %woken

woken:
  atomicrmw sub ptr @sleepers, i64 1 seq_cst
  call i32 @pthread_mutex_unlock(ptr @mutex)
  br label %idle
}
