"""Makes synthetic text of a chosen length without a tokenizer."""

import random
from itertools import accumulate

# Each is one token, with or without a space before it, in the tokenizers of GPT-2, T5 and SmolLM2.
_VOCABULARY = """
action add age air allow area arm art ask baby back bad begin big black blue body book boy build buy call car care
case center change child city class college come company control cost country court create cut data day doctor door
early effect end event eye face fact fall family father feel few field figure film find fire first fish follow food
foot force form free friend game girl give good great green ground group grow hair hand head health heart help high
history hold home hour house image include issue job keep kind know land large last law lead leader learn leave let
level life light like line little live long look lot love make man market matter member mind minute model money
month mother move movie music name nation need new news next night north number offer office oil old open other own
paper parent part party pass patient pay people person phone picture piece place plan player point policy power
price problem process product program project public pull raise rate reach read reason record red report require
result right road role room run same school season see sell send sense service set show side sit site small son
source space stand star start state stay step stop story street student study support system table take talk tax
team tell test thing think time town tree try turn type use value view voice wait walk wall want watch water way
week white wife win window word work worker world write year young
"""
WORDS = _VOCABULARY.split()
TAG_WORDS = 6
# A server that cannot be told to ignore the end-of-sequence token needs a reason to write on.
_INSTRUCTION = " now write a very long story about this"
_INSTRUCTION_WORDS = _INSTRUCTION.count(" ")
_MIN_QUESTION_WORDS = 32
# Every passage is a slice of one cycle of random words. The cycle is stored twice, so that no slice has to wrap.
_CYCLE_WORDS = 1 << 14
_TWO_CYCLES = [f" {word}" for word in random.Random(0).choices(WORDS, k=_CYCLE_WORDS)] * 2
_TEXT = "".join(_TWO_CYCLES)
_WORD_STARTS = [0, *accumulate(map(len, _TWO_CYCLES))]
del _TWO_CYCLES


def tag(number: int, words: int = TAG_WORDS) -> str:
    """Spells a number in words, lowest digit first, so that consecutive numbers differ in their first token."""
    base_256_digits = [(number >> 8 * position) & 255 for position in range(min(words, TAG_WORDS))]
    return " ".join([WORDS[digit] for digit in base_256_digits])


def passage(number: int, words: int) -> str:
    """Exactly that many words. The same number gives the same text, and another number another start."""
    rounds, rest = divmod(max(words - TAG_WORDS, 0), _CYCLE_WORDS)
    first = number * 7919 % _CYCLE_WORDS  # a prime, so that consecutive numbers start far apart
    start = _WORD_STARTS[first]
    whole = _TEXT[start : _WORD_STARTS[first + _CYCLE_WORDS]] * rounds if rounds else ""
    return tag(number, words) + whole + _TEXT[start : _WORD_STARTS[first + rest]]


def question(number: int, words: int) -> str:
    """A passage that, if it is long enough, ends by asking for a long reply."""
    if words < _MIN_QUESTION_WORDS:
        return passage(number, words)
    return passage(number, words - _INSTRUCTION_WORDS) + _INSTRUCTION
