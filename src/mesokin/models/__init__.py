"""Ready networks from the literature. Each is a `.crn` file in this folder that credits its source.

```python
net = mesokin.models.gene_feedback(k0=20.0)      # any value can be changed, as in `Network.set`
```
"""

from importlib import resources

from mesokin.errors import unknown_name
from mesokin.network.declare import Value
from mesokin.network.network import Network

_FILES = resources.files(__name__)


def names() -> list[str]:
    """The built-in models."""
    files = (file.name for file in _FILES.iterdir())
    return sorted(name.removesuffix(".crn") for name in files if name.endswith(".crn"))


def text(name: str) -> str:
    """The text form of a built-in model."""
    if name not in names():
        raise unknown_name(name, names(), "model")
    return (_FILES / f"{name}.crn").read_text(encoding="utf-8")


def get(name: str, /, **values: Value) -> Network:
    """A built-in model by name."""
    return Network.parse(text(name)).set(values)


def enzyme(**values: Value) -> Network:
    """An enzyme with two cooperating subunits that turns a steady supply of S into P."""
    return get("enzyme", **values)


def gene_feedback(**values: Value) -> Network:
    """A gene repressed by two copies of its own protein, which an enzyme degrades."""
    return get("gene_feedback", **values)


def two_stage(**values: Value) -> Network:
    """Transcription and translation, with the protein made in bursts."""
    return get("two_stage", **values)


def futile_cycle(**values: Value) -> Network:
    """Two enzymes that convert a substrate back and forth."""
    return get("futile_cycle", **values)


def jak_stat(**values: Value) -> Network:
    """JAK2-STAT5 signalling, driven by the input `pEpoR`, with a chain for the nuclear delay."""
    return get("jak_stat", **values)


def jak_stat_switch(**values: Value) -> Network:
    """The same with nuclear export that switches on at the time `tau`, for comparison."""
    return get("jak_stat_switch", **values)


def repressilator(**values: Value) -> Network:
    """Three genes that repress each other in a ring."""
    return get("repressilator", **values)


def bursty_gene(**values: Value) -> Network:
    """A protein made in bursts of geometric size."""
    return get("bursty_gene", **values)


def nascent_rna(**values: Value) -> Network:
    """A two-state gene whose transcripts take a fixed time to finish."""
    return get("nascent_rna", **values)


def dividing_gene(**values: Value) -> Network:
    """A gene that is replicated, in cells that divide."""
    return get("dividing_gene", **values)
