"""Which arguments count as paths: those that a class declares, or else those that look like one."""

from types import SimpleNamespace

import pytest

from hvdtrain.config.checks import refuse, to_config
from hvdtrain.config.paths import paths_in
from hvdtrain.config.targets import target_problems
from hvdtrain.distributed.preflight import check_config
from hvdtrain.distributed.world import SharedError
from hvdtrain.errors import UsageError
from hvdtrain.training.resume import _changed_keys


class Plain:
    def __init__(self, corpus=None, split_file=None, noise=None, tokenizer=None, inner=None): ...


class Books(Plain):
    path_arguments = ("corpus", "noise.folder", "tokenizer?")


class MoreBooks(Books):
    def __init__(self, notes_dir=None, **others): ...


class OneBook(Books):
    def __init__(self, root=None): ...


class Misspelt(Plain):
    path_arguments = ("corpos",)


class NoComma(Plain):
    path_arguments = "corpus"


def node(name, **arguments):
    return {"_target_": name if "." in name else f"{__name__}.{name}", **arguments}


@pytest.mark.parametrize(
    ("dataset", "paths"),
    [
        (node("Books", corpus=["a", "b"], split_file="/"), ["a", "b"]),
        (node("Books", noise={"folder": "a", "file": "b"}), ["a"]),
        (node("Books", tokenizer="/"), ["/"]),
        (node("Books", tokenizer="hub/name"), []),
        (node("Books", _args_=["/"]), ["/"]),
        (node("Plain", corpus="a", split_file="b", noise="/"), ["b", "/"]),
        (node("nowhere.Books", corpus="a", split_file="b"), ["b"]),
        (node("MoreBooks", corpus="a", split_file="b", notes_dir="c"), ["a", "c"]),
        (node("Plain", inner=node("Books", corpus="a", split_file="b")), ["a"]),
        (node("Books", inner=node("Plain", corpus="a", split_file="b")), ["b"]),
    ],
)
def test_declaration_decides_and_the_rule_by_name_covers_the_rest(dataset, paths):
    assert paths_in(dataset) == paths_in({"val": {"a.b": dataset}}) == paths


@pytest.mark.parametrize(
    ("name", "arguments", "paths"),
    [
        ("image.ImageFolder", {}, []),
        ("image.TFRecordImages", {"image_key": "/"}, []),
        ("image.WebDatasetImages", {"label_key": "/"}, []),
        ("speech.KaldiFolder", {"units": {"path": "u"}, "noise": {"path": ["n"]}}, ["u", "n"]),
        ("translation.ParallelText", {"vocabulary": "v"}, ["v"]),
        ("huggingface.Text", {"tokenizer": "/"}, ["/"]),
        ("huggingface.Text", {"tokenizer": "distilgpt2"}, []),
    ],
)
def test_shipped_datasets_declare_their_paths(name, arguments, paths):
    dataset = node(f"hvdtrain.recipes.{name}", path="p", **arguments)
    assert paths_in(dataset) == ["p", *paths] and not problems_of(dataset)


def problems_of(dataset):
    return target_problems(to_config({"data": {"train": dataset, "val": dataset}}), ("data",))


@pytest.mark.parametrize(
    ("name", "remedy"), [("Misspelt", "Did you mean corpus"), ("NoComma", "must be a tuple")]
)
def test_wrong_declaration_is_one_error(name, remedy):
    with pytest.raises(UsageError, match=rf"^{__name__}.{name}.path_arguments .*{remedy}"):
        refuse(problems_of(node(name)))


def test_subclass_need_not_take_the_paths_of_its_base():
    assert not problems_of(node("OneBook", root="a"))


def config_with(name, **arguments):
    both = node(name, **arguments)
    return to_config({"data": {"train": both}, "hooks": {"mine": both}})


def test_resume_lets_declared_paths_move_and_compares_the_rest():
    before, after = (config_with("Books", corpus=text, split_file=text) for text in "ab")
    assert set(_changed_keys(before, after)) == {"data.train.split_file", "hooks.mine.split_file"}


def compare_hosts(first, second):
    theirs = []
    check_config(SimpleNamespace(allgather=lambda facts: theirs.append(facts) or [facts]), second)
    world = SimpleNamespace(
        allgather=lambda facts: [facts, theirs.pop(0)], name=lambda *_: "rank 1"
    )
    check_config(world, first)


def test_hosts_may_differ_in_declared_paths_but_not_in_a_hooks_guessed_ones():
    compare_hosts(*(config_with("Books", corpus=text) for text in "ab"))
    with pytest.raises(SharedError, match=r"data\.train\.split_file"):
        compare_hosts(*(config_with("Books", split_file=text) for text in "ab"))
    with pytest.raises(SharedError, match=r"^On rank 1, hooks\.mine\.split_file"):
        compare_hosts(*(config_with("Plain", split_file=text) for text in "ab"))
