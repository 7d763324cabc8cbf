"""The tokenizer in a form that is quick to load and to send: no Transformers import after the first time."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import xxhash
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from packtrain.data.images.codec import ImageCodec
from packtrain.data.images.decoding import MOST_PIXELS
from packtrain.errors import InputError
from packtrain.model.files import SMALL_FILES, files_matching, tokenizer_folder
from packtrain.model.vision import ProcessorFiles
from packtrain.recipe.recipe import Recipe
from packtrain.storage.location import Location
from packtrain.text.encoding import detect_encoding

_CHATML_TOKENS = ("<|im_start|>", "<|im_end|>")
_BYTES_EOS = "<|endoftext|>"
_BYTES_TEMPLATE = (
    "{% for message in messages %}{{ message['role'] }}: {{ message['content'] }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


@dataclass(frozen=True)
class Codec:
    definition: str  # tokenizer.json
    specials: dict[str, str]  # bos_token, eos_token and so on, as chat templates name them
    template: str | None
    is_bytes: bool = False
    added_tokens: tuple[str, ...] = ()  # by the recipe, as special ones
    new_ids: tuple[int, ...] = ()  # of those among them that the vocabulary lacked, and of those that are reset
    named_templates: dict[str, str] = field(default_factory=dict)  # beside the default one, such as tool_use
    declared_tokens: tuple[str, ...] = ()  # all of model.add_tokens, which are meant as tokens wherever they occur
    defaults_version: int = 2
    images: ImageCodec | None = None  # in a run whose model reads images

    def template_for(self, has_tools: bool) -> str | None:
        """Choose among the model's chat templates as Transformers does."""
        return self.named_templates.get("tool_use", self.template) if has_tools else self.template

    @property
    def tokenizer(self) -> Tokenizer:
        return _parse(self.definition)

    @property
    def eos(self) -> int | None:
        return self.tokenizer.token_to_id(self.specials["eos_token"]) if "eos_token" in self.specials else None

    def without_space_after_the_end(self, text: str) -> str:
        """Strip any white space after a text's own end token.

        A line break there would hide that token, and the text would get another.
        """
        end = self.specials.get("eos_token")
        return text.rstrip() if end and text[-1:].isspace() and text.rstrip().endswith(end) else text

    @functools.cached_property
    def added_bos(self) -> int | None:
        """The token that the tokenizer itself puts before a text, if it does."""
        encoding = self.tokenizer.encode("a")
        return encoding.ids[0] if encoding.special_tokens_mask[:1] == [1] else None

    @functools.cached_property
    def special_tokens(self) -> dict[int, str]:
        added = self.tokenizer.get_added_tokens_decoder()
        return {number: token.content for number, token in added.items() if token.special}

    @functools.cached_property
    def any_special_token(self) -> re.Pattern[str]:
        return any_of(self.special_tokens.values())

    @functools.cached_property
    def added_ids(self) -> dict[str, int]:
        """The ids of the tokens that are matched whole, special or not, other than runs of white space."""
        added = self.tokenizer.get_added_tokens_decoder()
        return {token.content: number for number, token in added.items() if token.content.strip()}

    @functools.cached_property
    def any_added_token(self) -> re.Pattern[str]:
        return any_of(self.added_ids)

    @functools.cached_property
    def any_added_token_in_json(self) -> re.Pattern[str]:
        return any_of(json.dumps(token)[1:-1] for token in self.added_ids)

    @functools.cached_property
    def digest(self) -> str:
        further = [self.named_templates["tool_use"]] if "tool_use" in self.named_templates else []
        further += [self.images.files.digest, str(self.images.most_pixels)] if self.images else []
        return xxhash.xxh3_128_hexdigest(json.dumps([self.definition, self.specials, self.template, *further]).encode())


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern that matches the longest of these tokens."""
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


@functools.lru_cache(maxsize=2)
def _parse(definition: str) -> Tokenizer:
    tokenizer = Tokenizer.from_str(definition)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def codec_of(recipe: Recipe, cache: Path) -> Codec:
    """Load the recipe's tokenizer, with its new tokens and its chat template."""
    model = recipe.model
    folder = tokenizer_folder(model)
    codec = load_codec(
        folder, recipe.data.chat_template, cache, model.add_tokens, model.reset_tokens, recipe.defaults_version
    )
    if not model.reads_images:
        return codec
    return replace(codec, images=ImageCodec(ProcessorFiles.of(model), recipe.data.max_image_pixels or MOST_PIXELS))


def load_codec(
    folder: Path | None,
    template: str | None,
    cache: Path,
    add_tokens: Sequence[str] = (),
    reset: Sequence[str] = (),
    defaults_version: int = 2,
) -> Codec:
    """Load a tokenizer with its added tokens and chat template. `template` is `chatml`, Jinja text, or a file of it."""
    codec = _byte_codec() if folder is None else _folder_codec(folder, cache, defaults_version)
    codec = replace(codec, declared_tokens=tuple(add_tokens), defaults_version=defaults_version)
    is_chatml = template == "chatml" and not Path(template).is_file()
    codec = _with_tokens(codec, [*add_tokens, *(_CHATML_TOKENS if is_chatml else ())])
    for token in reset:
        if (number := codec.tokenizer.token_to_id(token)) is None:
            raise InputError(f"model.reset_tokens has {token}, which the tokenizer lacks; put it in model.add_tokens")
        codec = replace(codec, new_ids=tuple(dict.fromkeys([*codec.new_ids, number])))
    if template is None:
        return codec
    codec = replace(codec, named_templates={})
    if is_chatml:
        bos = "" if codec.added_bos is None else "{{- bos_token }}\n"
        return replace(codec, template=bos + Path(__file__).with_name("chatml.jinja").read_text())
    if "{" not in template:
        try:
            data = Path(template).read_bytes()
            template = data.decode(detect_encoding(data)).replace("\r\n", "\n")
        except (OSError, UnicodeError) as error:
            raise InputError(f"data.chat_template is neither Jinja text nor a readable file: {error}") from None
    return replace(codec, template=template)


def _with_tokens(codec: Codec, tokens: Sequence[str]) -> Codec:
    special = set(codec.special_tokens.values())
    if not (added := tuple(dict.fromkeys(token for token in tokens if token not in special))):
        return codec
    tokenizer = Tokenizer.from_str(codec.definition)
    new = [token for token in added if tokenizer.token_to_id(token) is None]
    tokenizer.add_special_tokens(list(added))
    new_ids = tuple(tokenizer.encode(token, add_special_tokens=False).ids[-1] for token in new)
    return replace(codec, definition=tokenizer.to_str(), is_bytes=False, added_tokens=added, new_ids=new_ids)


def _byte_codec() -> Codec:
    """Build the byte tokenizer, in which ids 0 to 255 are the bytes, and 256 ends a text."""
    # The byte-level alphabet shows a printable byte as itself, and the others in order from U+0100 on.
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    stand_ins = iter(sorted(character for character in alphabet if ord(character) > 255))
    vocabulary = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([_BYTES_EOS])
    return Codec(tokenizer.to_str(), {"eos_token": _BYTES_EOS}, _BYTES_TEMPLATE, is_bytes=True)


def _folder_codec(folder: Path, cache: Path, defaults_version: int) -> Codec:
    digest = xxhash.xxh3_128(b"defaults %d" % defaults_version)
    for name in files_matching(folder, SMALL_FILES):
        digest.update(name.encode() + (folder / name).read_bytes())
    memo = Location.of(cache / "tokenizers" / f"{digest.hexdigest()}.json")
    if known := memo.read_json():
        return Codec(**known)
    from transformers import AutoTokenizer

    try:
        loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        definition = loaded.backend_tokenizer.to_str()
        found = loaded.chat_template or (_processors_template(folder) if defaults_version > 1 else None)
    except Exception as error:  # Transformers raises whatever its converters do
        raise InputError(f"the tokenizer in {folder} cannot be loaded: {str(error)[:300]}") from None
    templates = dict(found) if isinstance(found, dict) else {"default": found}
    known = {
        "definition": definition,
        "specials": {name: token for name, token in loaded.special_tokens_map.items() if isinstance(token, str)},
        "template": templates.pop("default", None),
        "named_templates": templates if defaults_version > 1 else {},
    }
    memo.write_json(known)
    return Codec(**known)


def _processors_template(folder: Path) -> str | dict[str, str] | None:
    """Return the chat template that a multimodal model keeps with its processor, and not with its tokenizer."""
    if not files_matching(folder, ("chat_template.json", "processor_config.json")):
        return None
    from transformers import ProcessorMixin

    return ProcessorMixin.get_processor_dict(folder)[0].get("chat_template")


def tokenizer_difference(definition: str, other: str) -> str | None:
    """Return how the tokenizer definition `other` differs from `definition`, or None if their ids mean the same.

    The other may have further special tokens, as a tuned model often has.
    """
    if definition == other:
        return None
    first, second = map(json.loads, (definition, other))
    ours, theirs = map(_tokens_by_id, (first, second))
    for number, token in sorted(ours.items()):
        if theirs.get(number) != token:
            return f"its token {number} is {theirs.get(number, 'missing')!r}, and not {token!r}"
    if len(first["model"]["vocab"]) != len(second["model"]["vocab"]):
        return f"it has {len(theirs):,} tokens, and not {len(ours):,}"
    if first["model"].get("merges") != second["model"].get("merges"):
        return "it merges the same tokens in another order"
    return None


def _tokens_by_id(definition: dict[str, Any]) -> dict[int, str]:
    vocabulary = definition["model"]["vocab"]
    if isinstance(vocabulary, list):  # a unigram model's tokens, with their scores
        vocabulary = {token: number for number, (token, _) in enumerate(vocabulary)}
    added = {each["id"]: each["content"] for each in definition["added_tokens"]}
    return {number: token for token, number in vocabulary.items()} | added
