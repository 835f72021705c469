import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from examples.movielens_data import DataError, load

EXAMPLES = Path(__file__).parents[2] / "examples"
SCRIPTS = sorted(path.name for path in EXAMPLES.glob("*.py") if "__main__" in path.read_text("utf-8"))
QUICK = "criteo.py", "movielens.py", "multi_tower.py", "raw_ids.py", "tensordict_input.py"

MOVIES = """\
movieId,title,genres
30,"Café, The (2001: A Story) (1995)",Comedy|Drama
5,Unrated (1950),Western
10,Untitled,(no genres listed)
20000,Older (1980) ,Drama
"""
RATINGS = """\
userId,movieId,rating,timestamp
7,30,4.0,100
7,10,3.5,101
2,20000,5.0,102
2,30,0.5,103
"""
FEATURES = [[1, 1, 0, 0], [1, 0, 2, 1], [2, 0, 1, 2], [[1, 2], [0, 0], [2, 0], [1, 2]]]
LIKED = [1, 0, 1, 0]


def run(script, *args):
    command = [sys.executable, "-X", "utf8", EXAMPLES / script, *args]
    return subprocess.run(command, capture_output=True, encoding="utf-8")


def aucs(output):
    return [float(auc) for auc in re.findall(r"^ (?:plain|fxembed) .* ([01]\.\d{4}) *$", output, re.M)]


def check_movielens(output):
    plain, fused = aucs(output)
    assert min(plain, fused) > 0.77
    assert fused == pytest.approx(plain, abs=1.5e-4)  # the last printed digit
    assert "100,004 ratings" in output
    assert all(
        table in output for table in ("wide.user", "deep.user_x_year", "rows that a batch lacks catch up")
    )


def check_inspection(output):
    assert "27 of 28 tables have batched lookups, in 1 call, if run on 64 ranks" in output
    assert "match the untransformed model" in output and "causes it is 'drop_the_dropout'" in output


def check_losses(output, proof_of_fusion):
    plain, fused = map(float, re.search(r"loss: (\S+) plain, (\S+) with", output).groups())
    assert plain < 0.6 and fused == pytest.approx(plain, abs=1.5e-4)
    assert proof_of_fusion in output


def check_multi_tower(output):
    without, with_it = map(float, re.search(r"loss: (\S+) without the pass, (\S+) with", output).groups())
    assert without < 0.6 and with_it == pytest.approx(without, abs=1.5e-4)
    assert "Regroup of" in output and "one node" in output


def check_criteo(output):
    *_, (loss, guess) = re.findall(r"log loss (\S+), (\S+) by click rate", output)
    assert float(loss) < 0.9 * float(guess)
    assert "Training on generated data" in output and "is at sample 51,200" in output


def check_lightning(folder):
    if not importlib.util.find_spec("lightning"):
        pytest.skip("needs lightning")
    assert run("lightning_ranker.py", folder, "--crash-at=12").returncode != 0
    saved = torch.load(folder / "last.ckpt")
    assert saved["global_step"] == 8 and saved["state_dict"]["user.weight"].shape == (200_000, 16)
    result = run("lightning_ranker.py", folder)
    assert result.returncode == 0 and "Restored all states" in result.stderr + result.stdout, result.stderr
    assert float(re.search(r"Test loss after 3 epochs: (\S+)", result.stdout)[1]) < 0.6


def check_sasrec(output):
    plain, fused = map(float, re.findall(r"recall@10 ([\d.]+)", output))
    assert plain > 0.01 and fused == pytest.approx(plain, abs=0.002)  # one user's


def check_raw_ids(output):
    assert float(re.search(r"AUC: (\S+)", output)[1]) > 0.76 and "movie is dynamic" in output


def check_serving(output):
    trained, served = map(float, re.findall(r"AUC (\S+)", output))
    assert trained > 0.77 and served == pytest.approx(trained, abs=0.001) and "without fxembed" in output


def check_pruning(output):
    lines = re.findall(r"^(?:full|pruned|hashed) .* ([\d,]+) kB  AUC (\S+)$", output, re.M)
    sizes, (full, pruned, hashed) = zip(*((int(size.replace(",", "")), float(auc)) for size, auc in lines))
    assert full > 0.77 and pruned == pytest.approx(full, abs=0.005) and pruned > hashed
    assert sizes[2] < sizes[1] < 0.3 * sizes[0]


@pytest.mark.parametrize(
    "script", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.exhaustive) for name in SCRIPTS]
)
def test_example_gives_its_result(script, tmp_path):
    if script == "lightning_ranker.py":
        return check_lightning(tmp_path)
    check = {
        "criteo.py": check_criteo,
        "movielens.py": check_movielens,
        "inspect_graphs.py": check_inspection,
        "multi_tower.py": check_multi_tower,
        "pruning.py": check_pruning,
        "raw_ids.py": check_raw_ids,
        "sasrec.py": check_sasrec,
        "serving.py": check_serving,
        "tensordict_input.py": lambda output: check_losses(output, "2 of 2 have row updates"),
        "compile_backend.py": lambda output: check_losses(output, ": fxembed::lookup, fxembed::update\n"),
    }[script]
    arguments = {
        "multi_tower.py": ["--features=16", "--tables=4", "--rounds=6"],
        "sasrec.py": ["--epochs=1"],
        "movielens.py": ["--buckets=20000"],
        "criteo.py": ["--checkpoint", tmp_path / "saved", "--rows=10000", "--batch-size=256"],
    }
    arguments["serving.py"] = [tmp_path / "ranker.pt2"]
    result = run(script, *arguments.get(script, []))
    assert result.returncode == 0, result.stderr
    check(result.stdout)


@pytest.fixture
def download(tmp_path):
    def write(ratings=RATINGS, movies=MOVIES, suffix="csv", encoding="utf-8"):
        for name, text in [("ratings", ratings), ("movies", movies)]:
            if text is not None:
                (tmp_path / f"{name}.{suffix}").write_bytes(text.encode(encoding))
        return tmp_path

    return write


@pytest.mark.exhaustive
def test_movielens_trains_on_a_download(download):
    rows = [f"{user},{movie},{stars}" for user in range(1000) for movie, stars in [(30, 5), (10, 2), (5, 4)]]
    result = run(
        "movielens.py", "--buckets=100", "--data", download("\n".join(["userId,movieId,rating", *rows]))
    )
    assert "3,000 ratings by 1,000 users of 3 movies" in result.stdout, result.stderr
    assert aucs(result.stdout) == [1, 1]


@pytest.mark.parametrize(
    ("ratings", "cause"),
    [(None, "ratings.csv"), (RATINGS, "4 ratings are too few")],
    ids=["no file", "too few"],
)
@pytest.mark.sampled(every=2)
def test_movielens_states_a_problem_in_one_line(download, ratings, cause):
    result = run("movielens.py", "--buckets=100", "--data", download(ratings))
    assert result.returncode == 1
    [line] = result.stderr.splitlines()
    assert cause in line


def assert_reads_the_sample(folder):
    data = load(folder)
    assert [ids.tolist() for ids in data.features(slice(None))] == FEATURES
    assert data.liked.tolist() == LIKED
    assert data.sizes == [2, 3, 3, 3]


def separated(text, sep):
    return re.sub(r",(?! )", sep, text)


SAVED_AS = {
    "downloaded": lambda text: text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "bom": lambda text: "\ufeff" + text,
    "tabs": lambda text: separated(text, "\t"),
    "spaces": lambda text: separated(text, ", "),
    "semicolons and decimal commas": lambda text: separated(text, ";").replace(".", ","),
    "empty rows": lambda text: text.replace("\n", "\n\n,,\n"),
    "header in words": lambda text: text.replace("movieId", '"Movie ID"').replace("userId", "user_id"),
    "index column": lambda text: "\n".join(f"{i or ''},{line}" for i, line in enumerate(text.splitlines())),
    "ids as floats": lambda text: text.replace("30,", "30.0,"),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_reads_a_download(download, form):
    assert_reads_the_sample(download(SAVED_AS[form](RATINGS), SAVED_AS[form](MOVIES)))


def test_reads_windows_accents(download):
    assert_reads_the_sample(download(encoding="cp1252"))


def test_reads_the_1m_layout(download):
    ratings, movies = (separated(text.split("\n", 1)[1], "::").replace('"', "") for text in (RATINGS, MOVIES))
    assert_reads_the_sample(download(ratings, movies, suffix="dat", encoding="latin-1"))


def test_times_are_the_timestamps_or_else_the_order_of_the_file(download):
    assert load(download()).time.tolist() == [100, 101, 102, 103]
    dated = RATINGS.replace("101", "1970-01-01 00:01:41").replace("102", "1970-01-02")
    assert load(download(dated)).time.tolist() == [100, 101, 86400, 103]
    for ratings in (re.sub(r",\w+$", "", RATINGS, flags=re.M), re.sub(r",\d+$", ",", RATINGS, flags=re.M)):
        assert load(download(ratings)).time.tolist() == [2, 3, 4, 5]


def test_histories_hold_only_the_users_earlier_ratings(download, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    from examples.pruning import history

    data = load(download(RATINGS + "7,5,4,101\n7,20000,4,99\n2,10,4,104\n"))
    without_one = torch.tensor([0, 1, 2, 4, 5, 6])
    assert history(data, without_one, 2).tolist() == [[0, 4], [4, 3], [0, 0], [0, 4], [4, 3], [0, 0], [0, 4]]


def test_movies_without_genres_are_padding(download):
    assert load(download("userId,movieId,rating\n1,10,4\n")).genres.tolist() == [[0]]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"movies": None}, "cannot read .*movies.csv"),
        ({"ratings": ""}, "line 1 must name userId, movieId, rating"),
        ({"ratings": "My ratings\n" + RATINGS}, "line 1 must name .* 'My ratings'"),
        ({"ratings": RATINGS.replace("timestamp", "rating")}, "once each"),
        ({"encoding": "utf-16"}, "in UTF-8"),
        ({"ratings": "userId,movieId,rating\n"}, "ratings.csv has no rows"),
        ({"ratings": RATINGS.replace("3.5", "")}, "line 3: rating '' is not a number"),
        ({"ratings": RATINGS.replace("3.5", "35")}, "line 3: rating '35' is not a number from 0.5 to 5"),
        ({"ratings": RATINGS.replace("3.5", "3,5")}, "Expected 4 fields in line 3"),
        ({"ratings": RATINGS.replace("101", '"964,981,247"')}, "line 3: timestamp '964,981,247' is not"),
        ({"ratings": RATINGS.replace("101", "01/02/2000")}, "line 3: timestamp .* as in 2000-07-30"),
        ({"ratings": RATINGS.replace("20000", "20.000")}, "line 4: movieId '20.000' is not a whole number"),
        ({"ratings": RATINGS + "\nTotal,,13,\n"}, "line 7: userId 'Total'"),
        ({"ratings": RATINGS + "1,99,4,0\n"}, "line 6: movieId '99' is not listed in movies.csv"),
        ({"movies": MOVIES + "30,Another,Drama\n"}, "line 6: movieId '30' is not unique"),
        ({"suffix": "dat"}, "movies.dat has no column for title: expected movieId::title::genres"),
    ],
)
def test_names_what_is_wrong_with_a_download(download, files, cause):
    with pytest.raises(DataError, match=cause) as error:
        load(download(**files))
    assert "\n" not in str(error.value)
