"""The password and the query of a URL stay out of what gets logged or stored. All are made up."""

import pytest

from tfmpload.errors import without_secrets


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
