"""Finds which words of a container's command line reach the server, where a shell may stand in between."""

import re
import shlex
from dataclasses import dataclass
from pathlib import PurePosixPath

from latbench.engines import LAUNCHES

ALL_ARGUMENTS = '"$@"'
_SHELLS = {"sh", "bash", "ash", "dash", "ksh", "zsh"}
_LAUNCHERS = {"env", "exec", "tini", "dumb-init", "busybox"}
_ASSIGNMENT = re.compile(r"\w+=")
_POSITIONAL_PARAMETER = re.compile(r"\$\{?[0-9@*]")
_TOKEN = re.compile(
    r"""
      (?P<blank> [ \t]+ | \\\n | \\\Z | \#[^\n]* )
    | (?P<separator> && | ; | \n )
    | (?P<redirection> \d?>&\d )
    | (?P<word> (?: '[^']*+' | "(?:[^"\\]|\\.)*+" | \\[^\n] | \$\([^()]*+\) | [^\s'"\\;&|<>()`] )++ )
    | (?P<other> << | . )
    """,
    re.VERBOSE | re.DOTALL,
)


@dataclass(frozen=True)
class SimpleCommand:
    words: list[str]
    """As written, with their quotes."""
    end: int
    """Where in the script it ends."""


@dataclass(frozen=True)
class InlineScript:
    """A command line of the form `sh -c TEXT NAME ARGUMENT...`. The shell takes NAME as $0."""

    shell: list[str]
    text: str
    name: str | None
    arguments: list[str]

    @property
    def reads_arguments(self) -> bool:
        return bool(_POSITIONAL_PARAMETER.search(self.text))

    def last_command(self) -> SimpleCommand | None:
        """The script's last command. None if it is piped, sent to the background, or part of a here-document."""
        words: list[str] = []
        last, is_plain = None, True
        for token in _TOKEN.finditer(self.text):
            if token[0] in ("<<", "'", '"', "`"):  # What follows may be text and not commands.
                return None
            if token.lastgroup == "separator":
                words, is_plain = [], True
            elif token.lastgroup == "other":
                last, is_plain = None, False
            elif token.lastgroup == "word" and is_plain:
                words.append(token[0])
                last = SimpleCommand(words, token.end())
        return last


def _program(words: list[str]) -> list[str]:
    """The words from the program on, past whatever only launches it, such as `env NAME=VALUE` or `tini --`."""
    for index, word in enumerate(words):
        is_launcher_option = index > 0 and word.startswith("-")
        if not (PurePosixPath(word).name in _LAUNCHERS or is_launcher_option or _ASSIGNMENT.match(word)):
            return words[index:]
    return []


def _program_name(words: list[str]) -> str:
    return PurePosixPath(next(iter(_program(words)), "")).name


def inline_script(words: list[str]) -> InlineScript | None:
    if _program_name(words) not in _SHELLS:
        return None
    index = len(words) - len(_program(words)) + 1
    is_inline = False
    while index < len(words) and words[index].startswith(("-", "+")):
        letters = "" if words[index].startswith("--") else words[index]
        is_inline = is_inline or "c" in letters
        index += 2 if "o" in letters.lower() else 1  # As in `-o pipefail`.
    if not is_inline or index >= len(words):
        return None
    name = words[index + 1] if index + 1 < len(words) else None
    return InlineScript(words[:index], words[index], name, words[index + 2 :])


def _starts_server(words: list[str]) -> bool:
    name, arguments = _program_name(words), _program(words)[1:]
    if name.startswith("python") and "-m" in arguments[:-1]:
        return arguments[arguments.index("-m") + 1].startswith(tuple(one.module_prefix for one in LAUNCHES.values()))
    return any((name, *arguments)[: len(launch.command)] == launch.command for launch in LAUNCHES.values())


def with_arguments(words: list[str], added: list[str], script_name: str = "server") -> list[str] | None:
    """The command line with `added` added to the server's arguments. None if they might not reach it."""
    if not (script := inline_script(words)):
        is_script_file = _program_name(words) in _SHELLS or _program_name(words).endswith(".sh")
        # A script that is already given flags evidently passes them on.
        takes_flags = any(word.startswith("--") for word in _program(words))
        return [*words, *added] if takes_flags or not is_script_file else None
    if not (last := script.last_command()):
        return None
    if ALL_ARGUMENTS in last.words:
        return [*script.shell, script.text, script.name or script_name, *script.arguments, *added]
    if script.reads_arguments or not _starts_server(last.words):
        return None
    # Passed as parameters and not pasted into the script, so that the shell never interprets them.
    text = f"{script.text[: last.end]} {ALL_ARGUMENTS}{script.text[last.end :]}"
    return [*script.shell, text, script_name, *added]


def effective_words(words: list[str]) -> list[str]:
    """The command line without the words that a shell ignores, and with those that it passes on in their place."""
    if not (script := inline_script(words)):
        return words
    if not script.reads_arguments:
        return [*script.shell, script.text]
    if (last := script.last_command()) and last.words[-1] == ALL_ARGUMENTS:
        return [*script.shell, script.text[: last.end - len(ALL_ARGUMENTS)].rstrip(), *script.arguments]
    return words


def server_words(words: list[str]) -> list[str]:
    """The words of the command that starts the server, unquoted. Empty where a script does not make that plain."""
    if not (script := inline_script(words)):
        return words
    if not (last := script.last_command()):
        return []
    found = []
    for word in last.words:
        found += script.arguments if word == ALL_ARGUMENTS else shlex.split(word)
    return found
