"""The password and the query of a URL stay out of what gets logged or stored. All are made up."""

import dataclasses
import http.client
import os
import traceback
from pathlib import Path

import numpy as np
import pytest
from support import first_time

import tfmpload
from tfmpload.errors import without_secrets

# In two parts, so that a traceback's lines of code don't hold it.
SECRET = "made" + "up"
URL = f"https://me:{SECRET}-word@store.invalid/0.jpg?expires=9&signature={SECRET * 60}"


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("https://me:word@a.invalid/0.jpg?sig=1&b=2", "https://***@a.invalid/0.jpg?***"),
        ("https://token@a.invalid/0.jpg", "https://***@a.invalid/0.jpg"),
        ("s3://key:se/cr+et@bucket/a@2x.png", "s3://***@bucket/a@2x.png"),
        ("postgresql://me@corp:it's@db:5432/x", "postgresql://***@db:5432/x"),
        ("ftp://me:p@ss#1@a.invalid/x", "ftp://***@a.invalid/x"),
        ("redis://:word@a.invalid", "redis://***@a.invalid"),
        ("PosixPath('https:/me:word@a.invalid/0?t')", "PosixPath('https:/***@a.invalid/0?***')"),
        ("['az://a?sig=1', 'az://b?sig=2']", "['az://a?***', 'az://b?***']"),
        (
            "zip://0.jpg::https://me:word@a.invalid/z?t=1",
            "zip://0.jpg::https://***@a.invalid/z?***",
        ),
        ("retries with url: /0.jpg?sig=1 (Caused by", "retries with url: /0.jpg?*** (Caused by"),
        ("url    https://me:a-long-wo...", "url    https://***@..."),
        ("(see https://a.invalid/#token=1).", "(see https://a.invalid/#***)."),
    ],
)
def test_a_url_loses_its_login_and_query(text, shown):
    assert without_secrets(text) == shown
    assert without_secrets(shown) == shown


@pytest.mark.parametrize(
    "text",
    [
        "https://a.invalid:8080/icons/a@2x.png",
        "http://[::1]:80/a@b",
        "abfs://container@account.invalid/a",
        "Does load() leak memory? Is it gs://bucket/a?",
        "C:/photos/12:30@home.jpg",
        "https://a.invalid/page#section, or me@a.invalid",
    ],
)
def test_other_text_stays(text):
    assert without_secrets(text) == text


@dataclasses.dataclass
class Photo:
    url: str


def quotes_it(item):
    try:
        raise OSError(f"can't reach {URL}")
    except OSError as error:
        raise ValueError(f"bad item {item!r}") from error


def quotes_its_password(item, url=URL):
    http.client.HTTPConnection(url.split("/")[2])  # It fails on the port, and connects nowhere.


def quotes_its_signature(item):
    raise PermissionError(f"<Provided>{item.url.rpartition('=')[2]}</Provided>")


def printed(error):
    return "".join(traceback.format_exception(error)) + repr(error)


@pytest.mark.slow
@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.parametrize(
    ("item", "load"),
    [
        (URL, quotes_it),
        (Path(URL), Path.read_bytes),
        ({"url": URL.encode(), "more": np.array([URL])}, quotes_it),
        (7, quotes_its_password),
        (Photo(URL), quotes_its_signature),
    ],
    ids=["text", "path", "record", "password", "signature"],
)
def test_an_error_keeps_the_item_whole_and_shows_no_secret(make_loader, item, load, num_workers):
    with pytest.raises(tfmpload.SampleError) as caught:
        make_loader([item], load, batch_size=1, num_workers=num_workers).get_batch()
    assert SECRET not in printed(caught.value) and "***" in str(caught.value)
    assert repr(caught.value.item) == repr(item)


def test_the_log_of_a_crash_and_of_a_bad_sample_shows_none(make_loader, tmp_path, caplog):
    def load(url):
        if first_time(tmp_path / "died"):
            os._exit(1)
        return quotes_it(url) if url == URL else 1

    assert len(
        make_loader([URL, "a"], load, batch_size=2, on_error="drop", num_workers=1).get_batch()
    )
    assert caplog.text.count("'https://***@store.invalid/0.jpg?***'") >= 2
    assert SECRET not in caplog.text


def test_a_failed_setup_shows_none(make_loader):
    with pytest.raises(tfmpload.WorkerError, match="bad item") as caught:
        make_loader([1], setup=lambda: quotes_it(URL), batch_size=1, num_workers=1).get_batch()
    assert SECRET not in printed(caught.value)


def in_loader(source, **options):
    return tfmpload.Loader(source, batch_size=1, num_workers=0, **options).get_batch()


@pytest.mark.parametrize("url", [URL, f"https://me:{SECRET * 20}@store.invalid/a.py:b"])
@pytest.mark.parametrize(
    "call",
    [
        in_loader,
        lambda url: in_loader([1], load=url),
        lambda url: in_loader([1], load=[url]),
        lambda url: in_loader([1], sampler=lambda epoch: [url]),
        lambda url: in_loader(tfmpload.Stream([url], str)),
        lambda url: tfmpload.Stream(url, str),
        lambda url: tfmpload.Loader([1], batch_size=1).set_params({"at": {url}}),
        lambda url: tfmpload.Pool(str, num_workers=0).map(url),
        lambda url: tfmpload.Cached([1], str, directory=url),
        lambda url: tfmpload.preload([1], str, path=url),
        tfmpload.Mix,
        tfmpload.Balanced,
        tfmpload.class_folders,
    ],
)
def test_a_url_in_the_wrong_place_is_refused_without_them(call, url):
    with pytest.raises((TypeError, ValueError, tfmpload.Error)) as caught:
        call(url)
    assert SECRET not in printed(caught.value) and "***" in str(caught.value)
