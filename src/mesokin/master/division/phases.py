"""A gamma cycle along time, as so many equal phases after the last of which the cell divides."""

from mesokin.network.division import Division
from mesokin.network.expression import Call, call
from mesokin.network.network import Network
from mesokin.network.reaction import Reaction
from mesokin.process.stages import checked_shape

_PHASE, _PHASES = "#phase", "#phases"


def in_phases(net: Network, count: int) -> Network:
    """The same lineage, if nothing reads its age. The derivative by the CV is NaN."""
    structure, old = net.structure, net.structure.division
    assert old is not None
    assert isinstance(old.after, Call)
    values = net.declared_values() | {_PHASE: 0.0, _PHASES: checked_shape(net, old.after, count)}
    clock = Reaction((), [_PHASE], law=call("/", _PHASES, call("*", old.after.args[0], "volume")))
    over = call(">", call("*", _PHASE, "volume"), count - 0.5)
    new = Division(when=over, assignments=dict(old.stated) | {_PHASE: 0.0})
    return net.rebuilt(
        values,
        reactions=[*net.reactions, clock],
        species=[*structure.species, _PHASE],
        events=[new if event is old else event for event in structure.events],
    )
