"""Properties of the parsers that only a running node or the examples have. The seed is fixed."""

import csv
import string
from urllib.parse import quote

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as some
from training import IDS, step

import embank
from movielens import load_genres
from recommender import FILM, load_ratings

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
#: The encoding, line ending and quoting of a CSV file.
SAVINGS = some.tuples(
    some.sampled_from(["utf-8", "utf-8-sig"]),
    some.sampled_from(["\n", "\r\n"]),
    some.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
NUMBERS = some.integers(0, 10**9)


def save(path, saving, columns, lines):
    encoding, ending, quoting = saving
    with path.open("w", newline="", encoding=encoding) as file:
        writer = csv.DictWriter(file, columns, lineterminator=ending, quoting=quoting)
        writer.writeheader()
        writer.writerows(lines)
    return path


@seeded
@given(
    some.lists(some.tuples(NUMBERS, NUMBERS, some.integers(1, 10)), min_size=1),
    some.permutations(["userId", "movieId", "rating", "timestamp"]),
    SAVINGS,
)
def test_ratings_read_back_however_they_were_saved(tmp_path, ratings, columns, saving):
    lines = [{"userId": user, "movieId": film, "rating": halves / 2} for user, film, halves in ratings]
    read = load_ratings(save(tmp_path / "ratings.csv", saving, columns, lines))
    assert list(zip(read.users, read.films - FILM, 2 * read.stars, strict=True)) == ratings


@seeded
@given(
    some.dictionaries(NUMBERS, some.lists(some.text("ab-", min_size=1), min_size=1), min_size=1),
    some.text('é,"\n x'),
    SAVINGS,
)
def test_genres_keep_their_films_whatever_the_titles(tmp_path, films, title, saving):
    lines = [{"movieId": film, "title": title, "genres": "|".join(names)} for film, names in films.items()]
    read = load_genres(save(tmp_path / "movies.csv", saving, ["movieId", "title", "genres"], lines))
    names = list(dict.fromkeys(name for genres in films.values() for name in genres))
    assert {film: [names[number] for number in numbers] for film, numbers in read.items()} == films


@seeded
@given(some.binary(max_size=30), some.sampled_from([load_ratings, load_genres]))
def test_any_other_bytes_are_refused_with_the_files_name(tmp_path, junk, load):
    (path := tmp_path / "junk.csv").write_bytes(b"userId,movieId,rating,genres\nx,x" + junk)
    with pytest.raises(ValueError, match=r"junk\.csv"):
        load(path)


def test_only_the_bearer_of_the_token_gets_in(serve):
    node = serve({"EMBANK_TOKEN": "s3cret"})
    noise = some.text(string.ascii_letters + string.punctuation + "é ", max_size=2)

    @seeded
    @given(
        some.sampled_from(["Bearer", "bearer", "BEARER", "Basic", ""]) | noise,
        some.sampled_from([" ", "  ", "", "="]),
        some.sampled_from(["s3cret", "S3CRET", "s3cre", ""]),
        some.just("") | noise,
    )
    def check(scheme, gap, token, tail):
        header = scheme + gap + token + tail
        scheme, *rest = header.split() or [""]
        expected = 200 if (scheme.lower(), rest) == ("bearer", ["s3cret"]) else 401
        assert node.request("GET", "/v1/tables", Authorization=header).status == expected

    check()


def test_a_checkpoint_opens_by_its_url_whatever_its_bucket_is_called(manifest, tmp_path_factory):
    @settings(seeded, max_examples=15)
    @given(some.lists(some.sampled_from(["checkpoints", "a.json", "é #?", "100%", "%41", "a+b"]), max_size=3))
    def check(parts):
        folder = tmp_path_factory.mktemp("url")
        url = f"file://{quote(str(folder.joinpath('bucket', *parts)))}"
        with embank.open(manifest(checkpoints={"objectStore": {"url": url}}), folder / "data") as table:
            rows, saved = step(table, 0), table.checkpoint()
        for place in (saved.url, url, f"{url}/", folder.joinpath("bucket", *parts)):
            with embank.open_checkpoint(place) as opened:
                np.testing.assert_array_equal(opened.lookup(IDS), rows)

    check()
