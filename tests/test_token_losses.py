import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.token_losses import Mix, token_losses


def defined(logits, labels, weights, mix, wanted):
    log_q, hot = jax.nn.log_softmax(logits), jax.nn.one_hot(labels, logits.shape[1])
    p = hot if wanted is None else jax.nn.softmax(wanted)
    acceptance = jnp.minimum(p, jnp.exp(log_q)).sum(-1)
    divergence = (jax.scipy.special.xlogy(p, p) - p * log_q).sum(-1)
    losses = -mix.cross_entropy * (hot * log_q).sum(-1) + mix.kl * divergence + mix.total_variation * (1 - acceptance)
    return (weights * losses).sum(), acceptance


@pytest.mark.parametrize("mix", [Mix(), Mix(0, kl=1), Mix(0.1, 0.3, 1.8)])
@pytest.mark.parametrize("width, dtype", [(50, "float32"), (20_001, "float32"), (16_384, "bfloat16")])
def test_the_losses_and_their_gradient_follow_the_definition(implementation, mix, width, dtype):
    logits, change = jax.random.normal(jax.random.key(0), (2, 5, width)) * 4
    logits = (logits + jnp.array([0, 90, -90, 0, 0])[:, None]).astype(dtype)
    wanted = None if mix == Mix() else (logits + change / 4).astype(dtype)
    labels, weights = jnp.array([0, width - 1, 7, -1, 3]), jnp.array([1, 0.5, 2, 1, 0])

    def ours(logits):
        total, acceptance = token_losses(logits, labels, weights, mix, wanted, implementation=implementation)
        return 2 * total, acceptance

    def theirs(logits):
        total, acceptance = defined(logits, labels, weights, mix, None if wanted is None else wanted.astype(float))
        return 2 * total, acceptance

    found, slopes = jax.jit(jax.value_and_grad(ours, has_aux=True))(logits)
    expected, expected_slopes = jax.value_and_grad(theirs, has_aux=True)(logits.astype(float))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-6), found, expected)
    rtol = 1e-3 if dtype == "float32" else 0.01
    np.testing.assert_allclose(slopes.astype(float), expected_slopes, rtol=rtol, atol=2e-5)


def test_a_soft_loss_needs_the_wanted_logits():
    with pytest.raises(ValueError, match="need the wanted logits"):
        token_losses(jnp.zeros((1, 4)), jnp.zeros(1, int), jnp.ones(1), Mix(kl=1))
