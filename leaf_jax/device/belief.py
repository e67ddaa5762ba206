"""The forward filter of a continuous-time hidden Markov model of a cure.

The hidden variable is (pace, state, phase). A state is a chain of phases, each left at a constant rate, so its length
is Erlang-distributed around its duration in training, divided by the pace, which the filter also infers.
A belief is an array [paces, states, phases] that sums to 1.
"""

from functools import lru_cache

import numpy as np

PACES = (0.25, 0.5, 0.7, 1.0, 1.4, 2.0, 4.0)
PACE_PRIOR = np.array([0.03, 0.1, 0.22, 0.3, 0.22, 0.1, 0.03])
PHASES = 12  # a state's length varies by 1/√12, or 29%, at a given pace
EARLY_EXITS_PER_STATE = 0.15  # from any phase straight to the next state, as when the heat is turned up
RANDOM_JUMPS_PER_CURE = 0.01  # to any state, so that the filter can recover from any error
RELOADS_PER_LAST_STATE = 0.1
ERROR_FLOOR = 0.02  # no single frame rules a state out
TICKS_PER_STATE = 4096  # of the shortest state; time passes in whole ticks


def build_belief(state_weights: np.ndarray) -> np.ndarray:
    """Return the belief with the marginal `state_weights`, and the prior over pace and phase."""
    belief = PACE_PRIOR[:, None, None] * state_weights[:, None] * np.ones(PHASES)
    return np.asarray(belief / belief.sum())


def marginalize(belief: np.ndarray) -> np.ndarray:
    """Return the probability of each state under `belief`."""
    return np.asarray(belief.sum(axis=(0, 2)))


def advance_time(belief: np.ndarray, state_hours: tuple[float, ...], hours: float) -> np.ndarray:
    """The prediction step: propagate `belief` by `hours`, given the mean durations `state_hours`."""
    ticks = round(hours / min(state_hours) * TICKS_PER_STATE)
    advanced = (belief.reshape(len(PACES), 1, -1) @ _compute_transitions(state_hours, ticks)).reshape(belief.shape)
    last_state_probability = marginalize(belief)[-1]
    reload_probability = last_state_probability * -np.expm1(-RELOADS_PER_LAST_STATE * hours / state_hours[-1])
    jump_probability = -np.expm1(-RANDOM_JUMPS_PER_CURE * hours / sum(state_hours))
    advanced = mix_belief(advanced, np.eye(len(state_hours))[0], reload_probability)
    return mix_belief(advanced, np.ones(len(state_hours)), jump_probability)


def observe_frame(belief: np.ndarray, probabilities: np.ndarray, weight: float) -> np.ndarray:
    """The update step: multiply `belief` by a frame's `probabilities`, tempered by the exponent `weight`."""
    updated = belief * ((probabilities.astype(np.float64) + ERROR_FLOOR) ** weight)[:, None]
    return np.asarray(updated / updated.sum())


def mix_belief(belief: np.ndarray, state_weights: np.ndarray, fraction: float) -> np.ndarray:
    """Move `fraction` of the probability mass of `belief` to the states, in proportion to `state_weights`."""
    return np.asarray((1 - fraction) * belief + fraction * build_belief(state_weights))


@lru_cache(maxsize=8)
def _compute_transitions(state_hours: tuple[float, ...], ticks: int) -> np.ndarray:
    """Transition matrices [paces, from, to] between phases over `ticks`. The last phase is absorbing."""
    tick_hours = min(state_hours) / TICKS_PER_STATE
    states_per_tick = np.repeat(tick_hours / np.array(state_hours), PHASES)
    rates = np.diag(PHASES * states_per_tick[:-1], 1)
    early = np.arange(len(rates) - PHASES)
    rates[early, (early // PHASES + 1) * PHASES] += EARLY_EXITS_PER_STATE * states_per_tick[early]
    rates -= np.diag(rates.sum(axis=1))
    return np.linalg.matrix_power(np.eye(len(rates)) + np.multiply.outer(PACES, rates), ticks)
