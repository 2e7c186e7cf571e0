"""The whole file: its version, the problem that was posed, and the result."""

import json
from typing import Any

from mesokin.errors import ModelError
from mesokin.formats.results.fits import fit_record, restored_fit
from mesokin.formats.results.posteriors import posterior_record, restored_posterior
from mesokin.formats.results.values import decoded, encoded
from mesokin.inference.likelihoods.condition import LikelihoodOptions
from mesokin.inference.posterior import Posterior
from mesokin.inference.problem import InferenceProblem
from mesokin.inference.result import Fit

# Raise it for any change that an older release would misread, and keep reading the older ones.
VERSION = 1
_FIT, _POSTERIOR = "mesokin fit", "mesokin posterior"
_RESTORERS = {_FIT: restored_fit, _POSTERIOR: restored_posterior}
# What entries of the wrong kind or shape lead to.
_DAMAGE = (TypeError, ValueError, AttributeError, IndexError, OverflowError, RecursionError)


def write_result(result: Fit | Posterior) -> str:
    problem = result.problem
    kind, record = (
        (_FIT, fit_record(result))
        if isinstance(result, Fit)
        else (_POSTERIOR, posterior_record(result))
    )
    posed = problem._asdict() | {"options": problem.options._asdict()}
    entries = {"format": kind, "version": VERSION, **posed, **record}
    return _laid_out({name: encoded(x, f"the {name}") for name, x in entries.items()}) + "\n"


def _laid_out(value: Any, indent: str = "\n") -> str:
    """A line for each entry, but one for a whole array."""
    inner = f"{indent}  "
    if isinstance(value, dict) and value:
        entries = (f"{inner}{json.dumps(k)}: {_laid_out(x, inner)}" for k, x in value.items())
        return f"{{{','.join(entries)}{indent}}}"
    if isinstance(value, list) and value and all(isinstance(x, dict | str) for x in value):
        return f"[{','.join(inner + _laid_out(x, inner) for x in value)}{indent}]"
    return json.dumps(value, allow_nan=False)


def read_result(text: str) -> Fit | Posterior:
    try:
        entries = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"it is damaged or cut short, as it is not JSON: {error}") from None
    if not isinstance(entries, dict) or entries.get("format") not in (_FIT, _POSTERIOR):
        raise ModelError("it is not a fit or a posterior that mesokin has saved")
    version = entries.get("version")
    if type(version) is not int or version < 1:
        raise ModelError(f"it is damaged: its version is {version!r}")
    if version > VERSION:
        raise ModelError(
            f"it is in version {version} of the format, from a newer mesokin, and this one reads "
            f"up to version {VERSION}: upgrade mesokin"
        )
    try:
        return _restored(decoded(entries))
    except ModelError as error:
        raise ModelError(f"it is damaged, or holds what this release refuses: {error}") from None
    except KeyError as error:
        raise ModelError(f"it is damaged: the entry {error} is missing") from None
    except _DAMAGE as error:
        raise ModelError(f"it is damaged: an entry is of the wrong kind ({error})") from error


def _restored(entries: dict[str, Any]) -> Fit | Posterior:
    posed = {name: entries[name] for name in InferenceProblem._fields}
    problem = InferenceProblem(**posed)._replace(options=LikelihoodOptions(**entries["options"]))
    return _RESTORERS[entries["format"]](problem, entries)
