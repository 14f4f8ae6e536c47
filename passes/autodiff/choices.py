"""Finds the trip of a loop that last replaced a carried value, such as the argmin of a running minimum."""

from collections.abc import Mapping, Sequence

from xdsl.ir import Block

from kerngrad.dialects import kernel as k
from kerngrad.dialects.base import Op, Value, ops
from kerngrad.dialects.expr import Expr
from kerngrad.passes.autodiff.carried import Chain
from kerngrad.passes.autodiff.rules import Derivative, terms
from kerngrad.passes.autodiff.sweep import Replay


class ChainSlopes:
    """Replays trips of a loop, and tells for each chain whether the trip has kept its value.

    Each value of a chain gets a slope, which is its derivative by the value that was carried in. That is 1 or
    0, and it comes from the table of rules, so a tie is broken as it is everywhere else.
    """

    def __init__(self, replay: Replay, loop: k.LoopOp, chains: Mapping[int, Chain]) -> None:
        self.b = replay.b
        self._replay = replay
        self._body = loop.block
        self._slots = list(chains)
        self._chained = {value for chain in chains.values() for value in chain.values}
        self._slopes: dict[Value, Value] = {}

    def trip(self, arguments: Sequence[Value]) -> tuple[list[Value], list[Value]]:
        """What a trip yields, and the slope at the end of each chain."""
        for start in (self._body.args[1 + slot] for slot in self._slots):
            self._slopes[start] = self.b.constant(1.0, start.type)
        results = self._block(self._body, arguments)
        return results, [self._slope(k.yielded(self._body)[1 + slot]) for slot in self._slots]

    def _slope(self, value: Value) -> Value:
        return self._slopes[value] if value in self._chained else self.b.constant(0.0, value.type)

    def _block(self, block: Block, arguments: Sequence[Value]) -> list[Value]:
        values = self._replay.values
        values.update(zip(block.args, arguments, strict=True))
        *body, end = ops(block)
        for op in body:
            self.b.location = op.location
            inside = op.block.args[1:] if type(op) is k.LoopOp else op.outputs
            slots = [
                n for n, pair in enumerate(zip(op.outputs, inside, strict=True)) if self._chained & {*pair}
            ]
            results = self._with_slopes(op, slots) if slots else self._replay.op(op)
            values.update(zip(op.outputs, results, strict=False))
            self._slopes.update(zip([op.outputs[n] for n in slots], results[len(op.outputs) :], strict=True))
        return self._replay.new(end.inputs)

    def _with_slopes(self, op: Op, slots: Sequence[int]) -> Sequence[Value]:
        """Replay an op. Gives its results, and then the slopes of the results at the positions `slots`."""
        b, operands = self.b, self._replay.new(op.inputs)

        def region(block: Block, arguments: Sequence[Value] = ()) -> list[Value]:
            results, following = self._block(block, arguments), k.yielded(block)[-len(op.outputs) :]
            return results + [self._slope(following[n]) for n in slots]

        if type(op) is k.IfOp:
            then, otherwise = op.blocks
            return b.if_(operands[0], lambda: region(then), lambda: region(otherwise))
        if type(op) is k.LoopOp:
            body = op.block

            def trip(counter: Value, carried: Sequence[Value]) -> list[Value]:
                self._slopes.update(
                    zip([body.args[1 + n] for n in slots], carried[-len(slots) :], strict=True)
                )
                return region(body, [counter, *carried[: -len(slots)]])

            return b.loop(operands[0], operands[1:] + [self._slope(op.inputs[1 + n]) for n in slots], trip)
        assert isinstance(op, k.ElementwiseOp)
        (result,) = self._replay.op(op)
        primals = [Expr(b, value) for value in (result, *operands)]
        first, *others = (
            term(Derivative(Expr(b, self._slopes[operand])), *primals).value
            for operand, term in zip(op.inputs, terms(op), strict=True)
            if term and operand in self._chained
        )
        return result, sum(others, first).value


class WinnerSearch:
    """A replay of a loop that records each chain's winner, which is the trip that last replaced its value.

    Constructing it emits the replay.
    """

    def __init__(self, replay: Replay, loop: k.LoopOp, chains: Mapping[int, Chain]) -> None:
        self.b = b = replay.b
        slopes = ChainSlopes(replay, loop, chains)
        self._count, *initial = replay.new(loop.inputs)

        def split(values: Sequence[Value]) -> tuple[Sequence[Value], list[Sequence[Value]]]:
            """The loop's own values, and a record for each chain: a trip's number, and what entered it."""
            own = len(initial)
            return values[:own], [values[at : at + 1 + own] for at in range(own, len(values), 1 + own)]

        def trip(counter: Value, carried: Sequence[Value]) -> list[Value]:
            state, records = split(carried)
            results, ends = slopes.trip([counter, *state])
            this_trip = [(Expr(b, counter) + 1).value, *state]
            for slope, record in zip(ends, records, strict=True):
                replaced = Expr(b, slope).eq(0.0).value
                results += [b.select(replaced, *pair) for pair in zip(this_trip, record, strict=True)]
            return results

        no_trip = [b.constant(0, self._count.type), *initial]
        results, records = split(b.loop(self._count, initial + no_trip * len(chains), trip))
        replay.values.update(zip(loop.outputs, results, strict=True))
        self.numbers = [record[0] for record in records]
        """For each chain, its winning trip as counted from 1, or 0 if the initial value remains."""
        self._states = [record[1:] for record in records]

    def pick(self, turn: Value, numbers: Sequence[Value]) -> list[Value]:
        """For the chain at position `turn`, its entry in `numbers` and what was carried into its winner."""
        picked, *others = ([number, *state] for number, state in zip(numbers, self._states, strict=True))
        for n, record in enumerate(others, 1):
            is_next = Expr(self.b, turn).eq(n).value
            picked = [self.b.select(is_next, *pair) for pair in zip(record, picked, strict=True)]
        return picked

    def counter(self, number: Value) -> Value:
        """The loop counter of the trip with this `number`, clamped to the loop's range.

        The clamp changes nothing, but from it a launch can bound the indices that the trip uses.
        """
        counter, last = Expr(self.b, number) - 1, Expr(self.b, self._count) - 1
        return counter.apply(k.MaxOp, 0).apply(k.MinOp, last).value
