import jax
import pytest


@pytest.fixture(autouse=True)
def quick_compilation(request):
    """The quick tests are small, and would spend most of their time being optimised."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", "slow" not in request.keywords)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
