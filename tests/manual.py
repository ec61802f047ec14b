"""Reads the manual's pages: their code blocks, commands, links and headings."""

import re
import shlex
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
PROGRAM = "ray-fallback"
_SHELLS = ("sh", "bash", "shell", "console")


@dataclass(frozen=True)
class Block:
    where: str
    language: str
    text: str
    marker: str  # the words of an HTML comment just above it

    @property
    def file_name(self):
        """A YAML block that starts with `# name.yaml` is that file, for the commands of its page."""
        found = re.match(r"# ([\w.-]+\.yaml)\b", self.text)
        return found[1] if found and self.language == "yaml" else None


@dataclass(frozen=True)
class Command:
    where: str
    arguments: tuple[str, ...]
    output: str | None  # the file after `>`
    marker: str


class Page:
    def __init__(self, path):
        self.path = path
        self.name = str(path.relative_to(ROOT)) if path.is_relative_to(ROOT) else path.name
        self.text = path.read_text()
        self._tokens = MarkdownIt("commonmark").enable("table").parse(self.text)
        self._inline = [child for token in self._tokens for child in token.children or ()]

    @cached_property
    def blocks(self):
        blocks = []
        for before, token in zip([None, *self._tokens], self._tokens, strict=False):
            if token.type == "fence":
                comment = before and before.type == "html_block" and re.match(r"<!--(.*?)-->", before.content)
                where = f"{self.name}:{token.map[0] + 1}"
                blocks.append(
                    Block(where, token.info.strip(), token.content, comment[1].strip() if comment else "")
                )
        return blocks

    @property
    def commands(self):
        return [command for block in self.blocks if block.language in _SHELLS for command in _commands(block)]

    @property
    def mentions(self):
        """The words of each `ray-fallback ...` in the running text."""
        spans = (token.content for token in self._inline if token.type == "code_inline")
        return [span.split()[1:] for span in spans if span.startswith(f"{PROGRAM} ")]

    @property
    def links(self):
        links = [token.attrs.get("href") or token.attrs.get("src") for token in self._inline]
        html = (token.content for token in (*self._tokens, *self._inline) if token.type.startswith("html"))
        return [
            *filter(None, links),
            *(url for tag in html for url in re.findall(r'(?:src|href)="(.*?)"', tag)),
        ]

    @property
    def anchors(self):
        """As GitHub makes them from headings."""
        pairs = zip(self._tokens, self._tokens[1:], strict=False)
        headings = (
            "".join(c.content for c in text.children) for tag, text in pairs if tag.type == "heading_open"
        )
        return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def _commands(block):
    for line in block.text.replace("\\\n", " ").splitlines():
        if PROGRAM not in line or (block.language == "console" and not line.startswith("$ ")):
            continue
        # A quotation may go on over several lines.
        for ending in ("", "'", '"'):
            lexer = shlex.shlex(line + ending, posix=True, punctuation_chars=True)
            lexer.whitespace_split = True
            try:
                yield from _in_words(block, list(lexer))
                break
            except ValueError:
                continue


def _in_words(block, words):
    for index, word in enumerate(words):
        if word == PROGRAM or word.endswith(f"bin/{PROGRAM}"):
            rest = words[index + 1 :]
            end = next((i for i, each in enumerate(rest) if re.fullmatch(r"[|&;<>()]+", each)), len(rest))
            output = rest[end + 1] if rest[end : end + 1] == [">"] else None
            yield Command(block.where, tuple(rest[:end]), output, block.marker)
        elif f"{PROGRAM} " in word:  # a command in quotes, as for `bash -c` or `ray exec`
            yield from _commands(Block(block.where, "sh", word, "not run"))


def pages():
    return [Page(path) for path in (*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md")))]
