"""The deep scripts' losses, against closed forms and plain NumPy."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import run_training, save_arrays, save_random_dataset
from scipy import optimize, stats
from scripts import PVP_SCRIPTS, SHORT_FLAGS, create_state, get_name

from algorithms import pvp_sac, pvp_td3, sac, td3
from envs import datasets
from envs.policy import Policy, get_dense_layers

KEY = jax.random.key(0)

compile_loss = partial(jax.jit, static_argnums=1)


def create_inputs(module, path, base_args=None, **flags):
    """Flags, a state and a batch of every row. No head is zero, and no target equals its network."""
    dataset = datasets.load(path)
    args = replace(base_args or module.Args(), hidden=16, depth=2, lookahead=1, **flags)
    args, state = create_state(module, args, dataset)
    rng = np.random.default_rng(0)

    def perturb_params(params):
        return jax.tree.map(lambda leaf: leaf + np.float32(rng.normal(0, 0.1, leaf.shape)), params)

    copies = [name for name in state._fields if name.startswith("target") or name == "policy"]
    state = state._replace(**{name: perturb_params(getattr(state, name)) for name in copies})
    state = state._replace(actor=state.actor.replace(params=perturb_params(state.actor.params)))
    obs, action, reward, next_obs, terminal = dataset.transitions
    batch = module.Batch(
        obs=dataset.scaling.scale_obs(obs),
        action=dataset.scaling.scale_action(action),
        reward=reward,
        discount=np.float32(args.gamma) * ~terminal,
        next_obs=dataset.scaling.scale_obs(next_obs),
        action_bounds=(-1.0, 1.0),
        next_action_bounds=(-1.0, 1.0),
    )
    return args, state, batch


def apply_mlp(layers, x, layer_norm=False):
    for weight, bias in layers[:-1]:
        x = x @ np.float64(weight) + bias
        if layer_norm:
            x = (x - x.mean(axis=1, keepdims=True)) / np.sqrt(x.var(axis=1, keepdims=True) + 1e-5)
        x = np.maximum(x, 0)
    weight, bias = layers[-1]
    return x @ weight + bias


def apply_head(params, obs, name=None):
    """The output of the actor's named last layer, by default the mean's."""
    *hidden_layers, mean_layer = get_dense_layers(params)
    last_layer = get_dense_layers(params, name)[0] if name else mean_layer
    return apply_mlp([*hidden_layers, last_layer], obs)


def apply_policy(params, obs):
    return np.tanh(apply_head(params, obs) + apply_head(params, obs, "logged_mean"))


def apply_critics(params, obs, action, layer_norm=False):
    layers = get_dense_layers(params)
    middle = len(layers) // 2
    inputs = np.hstack([obs, action])
    return np.array([apply_mlp(critic, inputs, layer_norm)[:, 0] for critic in (layers[:middle], layers[middle:])])


def compute_values(state, params, obs, action):
    """The default critics' values, in reward units."""
    return state.value_offset + state.value_scale * apply_critics(params, obs, action, layer_norm=True)


def apply_behaviour_model(params, obs):
    mean = np.tanh(apply_head(params, obs, "logged_mean"))
    std = 0.01 + np.logaddexp(0, apply_head(params, obs, "logged_std") - 1)
    return mean, std


def minimise_equation_8(state, params, obs, action, data_value):
    """Q at each point, found numerically from the two densities there. The logged one is 1 at its mean."""
    mean, std = apply_behaviour_model(params, obs)
    logged_densities = (stats.norm.pdf(action, mean, 3 * std) / stats.norm.pdf(0, 0, 3 * std)).prod(axis=1)
    pseudo_density = 9 * state.prior_strength * state.td_error / (state.value_offset - state.prior_mean)

    def compute_loss(q, logged_density, target):
        return logged_density * (q - target) ** 2 + float(pseudo_density) * (q - float(state.prior_mean)) ** 2

    points = zip(logged_densities, np.broadcast_to(np.float64(data_value), len(obs)), strict=True)
    return np.array([optimize.minimize_scalar(compute_loss, args=point).x for point in points])


def record_critic_inputs(module, args, state, batch):
    """The observations and actions that `critic_loss` gives the critics: for the target, the data and the prior."""

    @jax.jit
    def trace_inputs():
        inputs = []

        def apply_and_record(params, obs, action):
            inputs.append(jnp.hstack([obs, action]))
            return state.critics.apply_fn(params, obs, action)

        critics = state.critics.replace(apply_fn=apply_and_record)
        module.critic_loss(critics.params, args, state._replace(critics=critics), batch, KEY)
        return inputs

    return jax.device_get(trace_inputs())


def test_the_default_critic_loss_is_the_bellman_error_in_units_of_the_value_scale():
    args, state, batch = create_inputs(pvp_td3, save_random_dataset(), target_noise=0)
    next_action = apply_policy(state.target_actor, batch.next_obs)
    next_q = compute_values(state, state.target_critics, batch.next_obs, next_action).min(axis=0)
    target = batch.reward + batch.discount * next_q
    errors = compute_values(state, state.critics.params, batch.obs, batch.action) - target
    loss, metrics = compile_loss(pvp_td3.critic_loss)(state.critics.params, args, state, batch, KEY)
    assert loss == pytest.approx(2 * np.mean((errors / state.value_scale) ** 2), rel=1e-3)
    assert metrics["td_loss"] == pytest.approx(np.square(errors).mean(), rel=1e-3)
    assert metrics["td_error"] == pytest.approx(np.abs(errors).mean(), rel=1e-3)


@pytest.mark.parametrize("row_count", [64, 1024])
def test_the_papers_critic_loss_is_algorithm_2(row_count):
    flags = {"alpha": 0.5, "target_noise": 0, "pseudo_noise": 0, "prior_mean": -3.0, "batch_size": row_count}
    args, state, batch = create_inputs(pvp_td3, save_random_dataset(row_count), pvp_td3.paper_args("file"), **flags)
    params = state.critics.params
    offset = batch.reward.min() / (1 - 0.99)  # The paper shifts the least reward to 0.
    next_action = apply_policy(state.target_actor, batch.next_obs)
    next_q = offset + apply_critics(state.target_critics, batch.next_obs, next_action).min(axis=0)
    target = batch.reward + 0.99 * (batch.discount > 0) * next_q
    q = offset + apply_critics(params, batch.obs, batch.action)
    pseudo_q = offset + apply_critics(params, batch.obs, apply_policy(state.actor.params, batch.obs))
    expected = ((q - target) ** 2 + 0.5 * (pseudo_q + 3) ** 2).mean(axis=1).sum()
    loss, _ = compile_loss(pvp_td3.critic_loss)(params, args, state, batch, KEY)
    assert loss == pytest.approx(expected, rel=1e-4)
    actor_loss = compile_loss(pvp_td3.actor_loss)(state.actor.params, args, state, batch)
    assert actor_loss == pytest.approx(-pseudo_q[0].mean(), rel=1e-5)
    np.testing.assert_allclose(pvp_td3.compute_q(args, state, batch.obs, batch.action), q.min(axis=0), rtol=1e-5)


def test_the_papers_pseudo_actions_have_the_noise_of_equation_9():
    args, state, batch = create_inputs(pvp_td3, save_random_dataset(1024), pvp_td3.paper_args("file"))
    target_inputs, _, pseudo_inputs = record_critic_inputs(pvp_td3, args, state, batch)
    pseudo_obs, pseudo_actions = np.hsplit(pseudo_inputs, [3])
    np.testing.assert_array_equal(pseudo_obs, batch.obs.repeat(10, axis=0))
    noise = pseudo_actions - apply_policy(state.actor.params, pseudo_obs)
    assert stats.kstest(noise.ravel(), stats.norm(0, 0.2).cdf).pvalue > 0.01
    assert noise.reshape(-1, 10).std(axis=1, ddof=1).mean() > 0.18  # Each of a state's actions has its own.
    target_noise = target_inputs[:, 3:] - apply_policy(state.target_actor, batch.next_obs)
    assert target_noise.std() == pytest.approx(0.01, rel=0.1)


def test_the_papers_sac_samples_its_pseudo_actions_from_the_policy():
    args, state, batch = create_inputs(pvp_sac, save_random_dataset(1024), pvp_sac.paper_args("file"))
    obs, action = np.hsplit(record_critic_inputs(pvp_sac, args, state, batch)[2], [3])
    std = np.exp(apply_head(state.actor.params, obs, "std") - 1)
    noise = (np.arctanh(action) - np.arctanh(apply_policy(state.actor.params, obs))) / std
    assert len(obs) == 10_240
    assert stats.kstest(noise.ravel(), "norm").pvalue > 0.01


@pytest.mark.parametrize("module", PVP_SCRIPTS, ids=get_name)
def test_the_papers_fixed_point_where_pseudo_data_meets_the_data(module):
    """One state that leads to itself, and a critic that cannot see the action."""
    path = save_arrays(obs=[1.0] * 4, action=[0.0] * 4, reward=[1.0] * 4, next_obs=[1.0] * 4, terminal=[0] * 4)
    flags = {"gamma": 0.8, "alpha": 0.3, "prior_mean": -2.0, "tau": 0.5, "critic_lr": 1e-3, "pseudo_actions": 1}
    args, state, batch = create_inputs(module, path, module.paper_args("file"), batch_size=4, **flags)
    apply_fn = state.critics.apply_fn
    critics = state.critics.replace(apply_fn=lambda params, obs, _: apply_fn(params, obs, obs + 1))
    buffer = jax.device_put(module.build_replay_buffer(args, datasets.load(path)))

    def update_and_measure(state, step):
        state, _ = module.update(args, buffer, state, step)
        return state, module.compute_q(args, state, batch.obs, batch.action)

    _, q = jax.lax.scan(update_and_measure, state._replace(critics=critics), np.arange(1, 3001))
    expected = (1 + args.alpha * args.prior_mean) / (1 - args.gamma + args.alpha)
    assert q[-200:].mean() == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("module", PVP_SCRIPTS, ids=get_name)
def test_the_reported_q_is_the_pointwise_minimum_of_equation_8(module):
    """Up to one factor on Q - mu, which makes Q the critic's own value at the mean logged action."""
    args, state, batch = create_inputs(module, save_random_dataset(action_size=2), prior_mean=-30.0)
    state = state._replace(prior_strength=1.0)
    mean_action, std = apply_behaviour_model(state.policy, batch.obs)
    action = np.float32(mean_action + 4 * std * batch.action)
    data_value = compute_values(state, state.critics.params, batch.obs, action).min(axis=0)
    posterior = minimise_equation_8(state, state.policy, batch.obs, action, data_value)
    peak_posterior = minimise_equation_8(state, state.policy, batch.obs, mean_action, data_value)
    peak_weight = (peak_posterior + 30) / (data_value + 30)
    q = module.compute_q(args, state, batch.obs, action)
    np.testing.assert_allclose(q + 30, (posterior + 30) / peak_weight, rtol=1e-3)
    assert np.abs(q - data_value).max() > 1
    np.testing.assert_allclose(module.compute_q(args, state, batch.obs, np.float32(action + 50)), -30, atol=1e-3)


def test_the_default_actor_maximises_the_log_of_that_posterior():
    args, state, batch = create_inputs(pvp_td3, save_random_dataset(action_size=2), alpha=2e-3, prior_mean=-30.0)
    state = state._replace(prior_strength=0.01)
    params = state.actor.params
    action = apply_policy(params, batch.obs)
    mean, std = apply_behaviour_model(params, batch.obs)
    posterior = minimise_equation_8(state, params, batch.obs, action, state.value_offset)
    peak_posterior = minimise_equation_8(state, params, batch.obs, mean, state.value_offset)
    support_penalty = -(state.value_offset + 30) * np.log((posterior + 30) / (peak_posterior + 30)).mean()
    log_likelihood = (std**2 / np.mean(std**2) * stats.norm.logpdf(batch.action, mean, std)).sum(axis=1).mean()
    behaviour_loss = -state.prior_strength * state.td_error * log_likelihood
    value = compute_values(state, state.critics.params, batch.obs, action)[0].mean()
    loss = compile_loss(pvp_td3.actor_loss)(params, args, state, batch)
    assert loss * state.value_scale + value == pytest.approx(2 * (support_penalty + behaviour_loss), rel=1e-3)


def test_only_the_logged_actions_move_the_behaviour_model():
    args, state, batch = create_inputs(pvp_td3, save_random_dataset())
    state = state._replace(prior_strength=0.01)
    mean, _ = apply_behaviour_model(state.actor.params, batch.obs)
    batch = batch._replace(action=np.float32(mean))
    grads = compile_loss(jax.grad(pvp_td3.actor_loss))(state.actor.params, args, state, batch)
    assert np.abs(grads["params"]["logged_mean"]["kernel"]).max() < 1e-4
    assert np.abs(get_dense_layers(grads)[-1][0]).max() > 1e-4


@pytest.mark.parametrize(("module", "base_module"), [(pvp_td3, td3), (pvp_sac, sac)], ids=get_name)
def test_alpha_zero_is_the_base_algorithm(module, base_module):
    flags = ["--dataset", save_random_dataset(), *SHORT_FLAGS, "--steps", 40]
    run_training(module, *flags, "--alpha", 0, 0.1, "--out", "pvp")
    run_training(base_module, *flags, "--out", "base")
    obs = np.random.default_rng(0).normal(size=(50, 3))
    base_action = Policy.load("base/policy-0.safetensors")(obs)
    np.testing.assert_allclose(Policy.load("pvp/policy-0.safetensors")(obs), base_action, atol=1e-4)
    assert np.abs(Policy.load("pvp/policy-1.safetensors")(obs) - base_action).max() > 1e-2


@pytest.mark.parametrize("module", PVP_SCRIPTS, ids=get_name)
def test_the_target_action_keeps_within_max_action_change(module):
    args, state, batch = create_inputs(module, save_random_dataset())
    low = batch.action - 0.01
    high = batch.action + 0.01
    target_inputs, _ = record_critic_inputs(module, args, state, batch._replace(next_action_bounds=(low, high)))
    unbounded_inputs, _ = record_critic_inputs(module, args, state, batch)
    np.testing.assert_allclose(target_inputs[:, 3:], unbounded_inputs[:, 3:].clip(low, high), atol=1e-6)


def test_the_actor_is_valued_at_the_action_that_max_action_change_allows():
    args, state, batch = create_inputs(pvp_td3, save_random_dataset(), alpha=0)
    bounds = (batch.action - 0.1, batch.action + 0.1)
    action = apply_policy(state.actor.params, batch.obs).clip(*bounds)
    expected = -compute_values(state, state.critics.params, batch.obs, action)[0].mean() / state.value_scale
    loss = compile_loss(pvp_td3.actor_loss)(state.actor.params, args, state, batch._replace(action_bounds=bounds))
    assert loss == pytest.approx(expected, rel=1e-4)


def test_sacs_log_density_is_that_of_a_squashed_gaussian():
    _, state, batch = create_inputs(sac, save_random_dataset())
    params = state.actor.params
    action, log_density = sac.sample_action(state.actor.apply_fn(params, batch.obs), KEY)
    action = np.float64(action)
    std = np.exp(apply_head(params, batch.obs, "std") - 1)
    expected = stats.norm.logpdf(np.arctanh(action), apply_head(params, batch.obs), std) - np.log(1 - action**2)
    np.testing.assert_allclose(log_density, expected[:, 0], atol=1e-3)


def test_sacs_actor_maximises_the_lower_critic_and_its_entropy():
    args, state, batch = create_inputs(sac, save_random_dataset(action_size=2))
    action, log_density = sac.sample_action(state.actor.apply_fn(state.actor.params, batch.obs), KEY)
    log_density = np.asarray(log_density)
    q = compute_values(state, state.critics.params, batch.obs, action).min(axis=0)
    loss, entropy = compile_loss(sac.actor_loss)(state.actor.params, args, state, batch, KEY)
    assert loss == pytest.approx((0.1 * log_density - q / state.value_scale).mean(), abs=1e-4)
    assert entropy == pytest.approx(-log_density.mean(), abs=1e-4)


@pytest.mark.parametrize(("target_entropy", "expected_sign"), [(-2.0, -1), (2.0, 1)])
def test_sacs_temperature_moves_the_entropy_towards_its_target(target_entropy, expected_sign):
    args, state, batch = create_inputs(sac, save_random_dataset(action_size=2), target_entropy=target_entropy)
    updated = jax.jit(sac.update_actor, static_argnums=0)(args, state, batch, KEY)
    change = updated.log_temperature.params["value"] - state.log_temperature.params["value"]
    assert change == pytest.approx(expected_sign * args.actor_lr, rel=1e-2)  # Adam's first step is its learning rate.


def test_the_papers_sac_actor_ends_in_a_layer_as_small_as_corls():
    """Xavier-uniform with gain 0.01, for 256 inputs and a mean and a log std for each of 6 actions."""
    params = jax.jit(sac.Actor(sac.paper_args("file"), 6).init)(KEY, np.zeros((1, 17), np.float32))
    for weight, bias in (get_dense_layers(params)[-1], *get_dense_layers(params, "std")):
        assert np.abs(weight).max() == pytest.approx(0.01 * np.sqrt(6 / (256 + 12)), rel=0.005)
        assert not bias.any()


def test_bfloat16_rounds_only_the_hidden_products():
    obs = np.random.default_rng(0).normal(size=(64, 3)).astype(np.float32)
    args = td3.Args(hidden=32, depth=2)
    actor = td3.Actor(args, 2)
    params = jax.jit(actor.init)(KEY, obs)
    rounded = jax.jit(td3.Actor(replace(args, precision="bfloat16"), 2).apply)(params, obs).mean
    assert rounded.dtype == np.float32
    assert 1e-5 < np.abs(rounded - apply_head(params, obs)).max() < 1e-2
