import pytest
from plant import assert_has_transitions, create_log, to_arrays

from envs.datasets import load

LOG = create_log(episodes=30)


def shift_flags(offset):
    return LOG.assign(**{name: LOG[name].shift(offset, fill_value=False) for name in ("terminated", "truncated")})


@pytest.mark.parametrize("keys", [(), ("episode",), ("step",), ("next_obs",)])
@pytest.mark.parametrize("offset", [1, -1])
def test_flags_that_are_a_row_off_are_refused_and_the_advice_reads_them(keys, offset):
    assert not LOG.terminated.iloc[-1]  # A late flag of the last row would not be in the file.
    arrays = to_arrays(shift_flags(offset), "terminated", "truncated", *keys)
    with pytest.raises(ValueError, match=f"row_offsets = {{ terminated = {offset} }}"):
        load(arrays)
    dataset = load(arrays, row_offsets={"terminated": offset})
    assert_has_transitions(dataset, LOG if "next_obs" in keys else LOG[~LOG.truncated])


@pytest.mark.parametrize("name", ["masks", "done"])
def test_an_inverted_flag_is_refused_and_the_advice_reads_it(name):
    log = create_log(trips=1)
    arrays = to_arrays(log, "episode") | {name: ~log.terminated}
    with pytest.raises(ValueError, match=f'may be 0 where episodes end.*"not `{name}`"'):
        load(arrays, terminated=name)
    assert_has_transitions(load(arrays, terminated=f"not `{name}`"), log)
