import pytest
from plant import assert_has_transitions, create_log, hide_successors, replace_steps_with_times, write_text

from envs.datasets import load

LOG = create_log()
USABLE = LOG[~LOG.truncated]
TABLE = hide_successors(LOG)
LINES = TABLE.to_csv(index=False).splitlines()


def test_a_file_as_a_spreadsheet_saves_it():
    table = hide_successors(replace_steps_with_times(LOG)).rename(columns=str.upper)
    lines = table.to_csv(sep=";", decimal=",").splitlines()
    text = "\r\n".join(["\ufeffRewards, by run;;", "", *lines[:5], "", ";;;;", *lines[5:], ";;;;", ""])
    assert_has_transitions(load(write_text(text, "it's [1]*.CSV")), USABLE)


def test_decimal_commas_that_outnumber_the_semicolons():
    transitions = load(write_text("obs;action;reward\n0,5;0,25;1,5\n1,125;0,5;2,5\n2,5;0,5;3,5")).transitions
    assert transitions.next_obs.tolist() == [[1.125], [2.5]]
    assert transitions.reward.tolist() == [1.5, 2.5]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
def test_semicolons_with_commas_in_the_titles_in_any_encoding(encoding):
    titles = {"obs_0": "Temp, inlet, °C", "obs_1": "Flow, m³/h", "action_0": "Valve, %", "reward": "Profit, €"}
    text = TABLE.rename(columns=titles).to_csv(sep=";", decimal=",", index=False)
    names = list(titles.values())
    dataset = load(write_text(text, encoding=encoding), observations=names[:2], actions=names[2], reward=names[3])
    assert_has_transitions(dataset, USABLE)


@pytest.mark.parametrize(
    "lines",
    [
        pytest.param([LINES[0], ",,°C,m3/h,%,EUR,-", *LINES[1:]], id="units"),
        pytest.param([LINES[0], ",,Inlet,Outlet,Valve,,", ",,F,N,1/min,,", *LINES[1:]], id="descriptions and units"),
        pytest.param([LINES[0], *(f"{line}," for line in LINES[1:])], id="rows end in a delimiter"),
        pytest.param([f"{LINES[0]},", *LINES[1:]], id="header ends in a delimiter"),
        pytest.param([line.replace(",", " , ") for line in LINES], id="padding"),
        pytest.param(["sep=,", "Exported by,operator 7", *LINES], id="preamble"),
    ],
)
@pytest.mark.parametrize("line_end", ["\n", "\r"])
def test_an_untidy_file_equals_the_clean_one(lines, line_end):
    assert_has_transitions(load(write_text(line_end.join(lines))), USABLE)


def test_a_compressed_file():
    TABLE.to_csv("log.csv.gz")
    assert_has_transitions(load("log.csv.gz"), USABLE)


@pytest.mark.parametrize("cell", ["?", "inf", "1e99", '"1,23,4"', "ON"])
def test_a_bad_cell_is_refused_with_its_column_and_line(cell):
    lines = ["Title", "", "note,obs_0,action_0,reward", ",m,kW,", '"two\nlines",1.5,0.5,1', "", f"x,{cell},0.5,1"]
    with pytest.raises(ValueError, match="^log.csv: 'obs_0' has .* in line 8;"):
        load(write_text("\n".join([*lines, "x,2.5,0.5,1"])))


def test_a_line_that_does_not_fit_is_refused_however_late_it_comes():
    with pytest.raises(ValueError, match="line 30002 does not fit"):
        load(write_text("obs,action,reward\n" + "1.5,0.5,1\n" * 30_000 + "1,5,0.5,1\n"))
