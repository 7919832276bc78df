from experiments import pools


def test_half_of_a_pool_lies_next_to_the_behaviour_value_on_both_sides():
    pool = set(map(int, pools.select_pool({str(value): value for value in range(100)}, 30.5, ["70"])))
    assert len(pool) == 16
    assert pool > {*range(27, 35), 0, 70, 99}
