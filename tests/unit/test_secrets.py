"""What is left out of recorded settings."""

from ledgerprobe.probe.secrets import flatten


def test_credentials_are_left_out_wherever_they_nest():
    settings = {
        "VLLM_API_KEY": "s1",
        "hf_token": "s2",
        "extra": '{"storage": {"aws_secret_access_key": "s3", "region": "eu"}}',
        "pairs": [["password", "s4"], ["port", 5]],
        "list": [{"auth": "s5"}, "plain"],
        "url": "redis://user:s6@cache:6379/0?token=s7",
        "MAX_TOKEN_THRESHOLD": 8,
        "tokenizer": "gpt2",
    }
    assert flatten("x", settings) == {
        "x.extra.storage.region": "eu",
        "x.pairs.port": "5",
        "x.list": "[plain]",
        "x.url": "redis://cache:6379/0",
        "x.MAX_TOKEN_THRESHOLD": "8",
        "x.tokenizer": "gpt2",
    }
