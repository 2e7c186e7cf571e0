import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from filtering import cases
from scipy import integrate, optimize, stats

import mesokin as mk
from mesokin.filtering.particle.cloud import systematic
from mesokin.filtering.particle.lookahead import Steering

KEY = jax.random.key(0)
STATES = ["x1", "x2", "x3"]
WALK = mk.StateSpace("x", transition=lambda x, t, p: x, noise=1.0)
WALK_DATA = mk.Data([1, 2, 3], {"x": [0.5, -0.3, 1.1]})


def over_keys(function, count):
    return jax.jit(lambda keys: jax.lax.map(function, keys))(jax.random.split(KEY, count))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "most_sd", "most_state_error"),
    [
        ({"sampled": "all", "adapted": False}, 1.5, 0.15),
        ({"sampled": "x1", "adapted": False}, 1.0, 0.08),
        ({"sampled": "x1"}, 0.4, 0.03),
    ],
    ids=["bootstrap", "plain", "adapted"],
)
def test_agreement_with_the_kalman_filter(options, most_sd, most_state_error):
    def run(key):
        result = cases.run_linear(mk.RBPF(500, **options), key=key)
        return result.log_likelihood, result.mean.select(STATES).array

    (likelihoods, means), (exact, exact_means, sds) = over_keys(run, 200), cases.kalman()
    cases.assert_unbiased(likelihoods, exact)
    assert likelihoods.std() < most_sd
    assert np.sqrt(np.mean(((means - exact_means) / sds) ** 2)) < most_state_error


@pytest.mark.slow
def test_the_adapted_order_is_unbiased_and_by_default_guided():
    def likelihoods(**options):
        method = mk.RBPF(50, sampled="x1", **options)
        return over_keys(lambda key: cases.run_linear(method, key=key).log_likelihood, 100)

    default, plain = likelihoods(), likelihoods(guided=False)
    cases.assert_unbiased(default, cases.kalman()[0])
    cases.assert_unbiased(plain, cases.kalman()[0])
    # The ratio of two sds from 100 runs has a standard error of a tenth.
    assert default.std() < 0.7 * plain.std()


@pytest.mark.slow
def test_on_a_linear_model_the_guide_is_perfect():
    """Within one block of rows every path then has the same weight: the exact likelihood."""
    rng = np.random.default_rng(0)
    data = mk.Data(
        [0, 2, 3, 7], {"y1": [0.3, np.nan, *rng.normal(size=2)], "y2": rng.normal(size=4)}
    )
    guided, exact = (
        mk.run_filter(cases.LINEAR, cases.LINEAR_SEEN, data, method=method, key=KEY).log_likelihood
        for method in (mk.RBPF(1, sampled=["x1", "x3"], guided=True), mk.EKF())
    )
    np.testing.assert_allclose(guided, exact, rtol=1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("guided", [None, True])
def test_the_guide_leaves_a_nonlinear_likelihood_and_its_gradient_unbiased(guided):
    ys, grid = np.array([1.5, -0.4, 2.2, 0.1]), np.linspace(-9, 9, 601)

    def exact(a):
        belief, total = stats.norm.pdf(grid), 0.0
        for y in ys:
            moves = stats.norm.pdf(grid[:, None], 0.5 * grid + a[0] * np.sin(grid), 0.7)
            belief = moves @ (belief / belief.sum()) * stats.norm.pdf(y, grid, 0.6)
            total += np.log(belief.sum() * (grid[1] - grid[0]))
        return total

    model = mk.StateSpace(
        "x",
        transition=lambda x, t, p: 0.5 * x + p["a"] * jax.numpy.sin(x),
        noise=0.49,
        covariance=1.0,
        parameters={"a": 1.0},
    )
    problem = mk.Observation("x", sd=0.6), mk.Data([1, 2, 3, 4], {"x": ys})

    def likelihood(a, key):
        method = mk.RBPF(500, guided=guided, alpha=1.0)
        return mk.run_filter(model.set(a=a), *problem, method=method, key=key).log_likelihood

    values, slopes = over_keys(lambda key: jax.value_and_grad(likelihood)(1.2, key), 1000)
    cases.assert_unbiased(values, exact([1.2]))
    assert abs(slopes.mean() - cases.differences(exact, np.array([1.2]))[0]) < 4 * stats.sem(slopes)


@pytest.mark.slow
@pytest.mark.parametrize("threshold", [0.5, 1.0])
def test_a_guide_that_sees_one_of_two_modes_leaves_the_default_unbiased(threshold):
    """The data tell the square of x. Its sign stays open, and the guide knows the wrong one."""
    ys, grid = (
        np.array([[0.4, 3.8, 4.3, 3.9], [0.6, np.nan, np.nan, -2.0]]),
        np.linspace(-7, 7, 701),
    )
    moves, belief = stats.norm.pdf(grid[:, None], grid, 0.3), stats.norm.pdf(grid, 0.5, 1.5)
    belief *= grid[1] - grid[0]
    for square, value in ys.T:
        # The second state is the square of the first, a step late, with noise of variance 0.09.
        belief = moves @ (belief * stats.norm.pdf(square, grid**2, np.hypot(0.3, 2.0)))
        belief *= (grid[1] - grid[0]) * np.nan_to_num(stats.norm.pdf(value, grid, 2.0), nan=1.0)
    model = mk.StateSpace(
        ["x", "square"],
        transition=lambda x, t, p: jax.numpy.stack([x[0], x[0] ** 2]),
        noise=0.09,
        mean=np.array([0.5, 0.0]),
        covariance=np.diag([2.25, 0.0]),
    )
    seen = mk.Observation(["square", "x"], sd=2.0)
    data = mk.Data([1, 2, 3, 4], {"square": ys[0], "x": ys[1]})
    method = mk.RBPF(100, sampled="x", resample_below=threshold)
    run = lambda key: mk.run_filter(model, seen, data, method=method, key=key)  # noqa: E731
    values = over_keys(lambda key: run(key).log_likelihood, 2000)
    cases.assert_unbiased(values, np.log(belief.sum()))
    assert stats.sem(np.exp(values) / belief.sum()) < 0.02


def test_no_weight_exceeds_the_plain_one_by_more_than_the_inverse_of_the_plain_share():
    ratios = np.array([-np.inf, -700.0, -1.0, 0.0, 5.0, 700.0])
    weights = np.exp(Steering(ratios < 0, ratios, np.zeros(())).correction(0.5))
    np.testing.assert_allclose(weights, 2 / (1 + np.exp(ratios)), rtol=1e-12)


@pytest.mark.slow
def test_the_smoother_agrees_with_the_joint_gaussian():
    smoothed = cases.run_linear(mk.RBPF(500, sampled="x1"), key=KEY).smoothed
    means, sds = cases.smoothed_linear()
    # At least 25 ancestors stand behind each mean, so its error is at most a fifth of the sd.
    assert np.sqrt(np.mean(((smoothed.mean.select(STATES).array - means) / sds) ** 2)) < 0.2
    assert np.mean(smoothed.sd.select(STATES).array / sds) == pytest.approx(1, abs=0.05)


def maximum_likelihood():
    best = optimize.minimize(lambda theta: -cases.kalman(theta)[0], cases.THETA).x
    score = lambda x: cases.differences(lambda theta: cases.kalman(theta)[0], x)  # noqa: E731
    return best, np.sqrt(np.diag(np.linalg.inv(-cases.differences(score, best, 1e-3))))


def particle_score(alpha):
    method = mk.RBPF(200, sampled="x1", alpha=alpha)
    return jax.grad(lambda theta, key: cases.run_linear(method, theta, key).log_likelihood)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(("alpha", "consistent"), [(1.0, True), (0.0, False)])
def test_the_mop_gradient_is_the_score_and_the_naive_one_is_not(alpha, consistent):
    best, errors = maximum_likelihood()
    # Above the maximum: below it the naive bias happens to cross zero on these data.
    theta = best + np.array([2 * errors[0], 0, 0])
    gradients = over_keys(lambda key: particle_score(alpha)(theta, key), 200)
    exact = cases.differences(lambda theta: cases.kalman(theta)[0], theta)
    within = np.abs(gradients.mean(axis=0) - exact) < 4 * stats.sem(gradients)
    assert within.all() if consistent else not within[0]


@pytest.mark.slow
def test_adam_on_the_default_gradient_finds_the_maximum():
    import optax

    adam, (best, errors) = optax.adam(0.03), maximum_likelihood()

    def step(carry, key):
        change, state = adam.update(-particle_score(0.9)(carry[0], key), carry[1])
        return (carry[0] + change, state), carry[0]

    start = cases.THETA + np.array([-0.2, 0.5, -0.5])
    path = jax.lax.scan(step, (start, adam.init(start)), jax.random.split(KEY, 200))[1]
    assert np.all(np.abs(path[100:].mean(axis=0) - best) < 0.25 * errors)


@pytest.mark.parametrize("threshold", [0.0, 0.7, 1.0])
def test_the_likelihood_is_right_at_any_resampling_threshold(threshold):
    method = mk.RBPF(100, adapted=False, resample_below=threshold)
    seen = mk.Observation("x", sd=1.0)
    run = lambda key: mk.run_filter(WALK, seen, WALK_DATA, method=method, key=key)  # noqa: E731
    cases.assert_unbiased(over_keys(lambda key: run(key).log_likelihood, 1000), -4.430060)


@pytest.mark.slow
def test_collapse_is_reported_and_a_transform_gives_the_same_numbers():
    def run(sd):
        seen, method = mk.Observation("x", sd=sd), mk.RBPF(100, adapted=False)
        return mk.run_filter(WALK, seen, WALK_DATA, method=method, key=KEY)

    with pytest.warns(mk.MesokinWarning, match="collapsed at t = 1.*-inf"):
        impossible = run(0.0)
    with pytest.warns(mk.MesokinWarning, match="collapsed at t = "):
        poor = run(1e-3)
    batch = jax.vmap(run)(np.array([0.0, 1e-3, 1.0]))
    assert impossible.log_likelihood == -np.inf
    assert impossible.status == mk.Status.IMPOSSIBLE_DATA
    each = [result.log_likelihood for result in (impossible, poor, run(1.0))]
    np.testing.assert_allclose(batch.log_likelihood, each, rtol=1e-10)
    assert batch.collapsed.tolist() == [True, True, False]


@pytest.mark.slow
def test_singular_noise_keeps_a_conserved_total():
    net = mk.Network.parse("A <-> B, 1, 2; B <-> C, 3, 1", initial={"A": 100, "B": 50, "C": 150})
    data = mk.Data([0.5, 1.0, 2.0], {"A": [104.0, 92.0, 99.0]})
    method = mk.RBPF(1000, sampled="all")
    result = mk.run_filter(net, mk.Observation("A", sd=5.0), data, method=method, key=KEY)
    np.testing.assert_allclose(result["A"] + result["B"] + result["C"], 300, rtol=1e-12)
    rates = lambda x, t: [x[0], 2 * x[1], 3 * x[1], x[2]]  # noqa: E731
    jumps = [[-1, 1, 0, 0], [1, -1, -1, 1], [0, 0, 1, -1]]
    ts, ys = np.asarray(data.ts), np.asarray(data["A"])
    exact = cases.restarted_lna(rates, jumps, [100, 50, 150], ts, ys, [[1, 0, 0]], 5.0)
    error = np.sqrt(np.sum(1 / result.ess - 1 / 1000))
    assert abs(result.log_likelihood - exact) < 4 * error
    assert "Sampled: A, B, C. Linear: none." in repr(result)


def test_poisson_counts_of_a_species_with_a_skewed_start():
    """With no reaction at work, the counts are Poisson with one gamma-distributed mean."""
    net, ys = mk.Network.parse("X -> 0, 0"), np.array([0.0, 3.0, 1.0])
    seen, data = mk.Observation("X", noise="poisson"), mk.Data([0, 1, 2], {"X": ys})
    options = {
        "method": mk.RBPF(200),
        "start": {"X": dist.Gamma(1.5, 0.5)},
        "substeps": mk.Euler(1),
    }
    density = lambda x: stats.gamma.pdf(x, 1.5, scale=2) * stats.poisson.pmf(ys, x).prod()  # noqa: E731
    run = lambda key: mk.run_filter(net, seen, data, key=key, **options).log_likelihood  # noqa: E731
    cases.assert_unbiased(over_keys(run, 200), np.log(integrate.quad(density, 0, 50)[0]))


@pytest.mark.slow
def test_a_shared_covariance_gives_the_numbers_of_separate_ones():
    text = "0 => M, 9 / (1 + P^2); M -> M + P, 2; P -> 0, 1; M -> 0, 1 + {}"
    seen, data = mk.Observation(["M", "P"], sd=1.0), mk.Data([0.2, 0.4], {"M": [2, 3], "P": [0, 1]})
    options = {"key": KEY, "process_noise": 1.0, "substeps": mk.Euler(0.1)}
    # The split is read from the expressions, so the second model is not known to be separable.
    shared, separate = (
        mk.run_filter(
            mk.Network.parse(text.format(term)), seen, data, method=mk.RBPF(50), **options
        )
        for term in ("0", "0 * P")
    )
    assert shared.sampled == separate.sampled == ("P",)
    np.testing.assert_allclose(shared.log_likelihood, separate.log_likelihood, rtol=1e-12)
    np.testing.assert_allclose(shared.sd, separate.sd, rtol=1e-9)


@pytest.mark.slow
def test_liu_west_and_linear_parameters_find_a_conjugate_posterior():
    model = mk.StateSpace("x", transition=lambda x, t, p: x, noise=0.0)
    seen = mk.Observation({"y": "log(k)", "z": "v"}, sd=0.5, parameters={"k": 1.0, "v": 1.0})
    ys = np.random.default_rng(0).normal(1.0, 0.5, (2, 5))
    data = mk.Data(np.arange(1, 6), {"y": ys, "z": ys + 2})
    priors = {"k": dist.LogNormal(0.5, 0.4), "v": dist.Gamma(25.0, 10.0)}
    result = mk.run_filter(model, seen, data, method=mk.RBPF(4000), key=KEY, estimate=priors)
    assert (result.sampled, result.linear) == (("x", "k"), ("v",))
    assert result.parameters["v"] == pytest.approx((2.5 + (ys + 2).sum()) / 11)
    precision = 1 / 0.4**2 + 10 / 0.5**2
    mean = (0.5 / 0.4**2 + ys.sum() / 0.5**2) / precision
    posterior = stats.lognorm(precision**-0.5, scale=np.exp(mean))
    error = np.sqrt(np.sum(1 / result.ess))
    assert abs(result.parameters["k"] - posterior.mean()) < 4 * error * posterior.std()
    assert result.sd["k"][-1, -1] == pytest.approx(posterior.std(), rel=4 * error / np.sqrt(2))


def test_systematic_resampling_rounds_each_share_up_or_down():
    rng = np.random.default_rng(0)
    weights = rng.dirichlet(np.full(30, 0.3), 200) * (rng.random((200, 30)) > 0.2)
    shares = 30 * weights / weights.sum(axis=1, keepdims=True)
    ancestors = jax.jit(jax.vmap(systematic))(jax.random.split(KEY, 200), weights)
    offspring = np.array([np.bincount(row, minlength=30) for row in np.asarray(ancestors)])
    assert np.all((np.floor(shares) <= offspring) & (offspring <= np.ceil(shares)))
