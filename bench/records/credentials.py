"""How a token, a password or a key is recognised: by its name, by its place in a URL, or by its shape.

Training code is full of words like "token" and "key" that name no secret, so a name falls into one of three
classes. `hub_token` is certain, and `max_tokens` is ordinary. `key` is doubtful, and there the value decides:
`--key image` is ordinary, and `--key` with 32 random characters is not.

Logs pass through here, so every pattern is either bounded or consumes what it has scanned.
"""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache

MASK = "<secret>"
Span = tuple[int, int]

# These three match a name in lower case, with one underscore between its words.
_CERTAIN = re.compile(
    r"pass(word|wd|_?phrase)s?(_|$)|secrets?(_|$)|credentials?$|_(pwd|pass|pw)$(?<!ward_pass)"
    r"|(api|access|account|app|auth|aws|client|comet|encryption|hf|licen[cs]e|master|openai|private|secret"
    r"|service|signing|storage|subscription|wandb)_?keys?(_|$)"
    r"|(access|api|auth|bearer|gh|github|hf|hub|refresh|session)_?token(_|$)|token$|auth(orization)?$"
    r"|(admin|db|ftp|redis|smtp|sql|user)(pass|pwd?)$"
)
_DOUBTFUL = re.compile(r"(token|key|auth|pass|pwd|sig|signature|cookie|creds)s?(_|$)|(^|_)(pat|login|wandb)$")
_ORDINARY = re.compile(
    r"_(bits|dim|dir|endpoint|env|file|host|ids?|len|length|mode|name|path|prob|size|sock|type|url|user|var)$"
    r"|^(add|ask|has|is|max|min|n|no|num|use|with)_"
    r"|(^|_)(audio|blank|bos|class|cls|dist|end|eod|eos|eot|first|image|img|initializer|instance|last|mask"
    r"|new|next|pad|padding|per|placeholder|query|sep|source|special|start|stop|target|think|trigger|unk|video)_?token$"
    r"|(^|_)(first|second|single|one|two|multi|per|last)_pass$"
)
_RANDOM = re.compile(
    r"(?<![a-z\d])((?=[a-z]*+\d)(?=\d*+[a-z])[a-z\d]{16}|[\da-f]{8}(-[\da-f]{4}){3}-)", re.IGNORECASE
)
# A key in base64 may have a mark every few characters, but it mixes both cases with digits.
_MIXED = re.compile(r"(?=.*[a-z])(?=.*[A-Z])(?=.*\d)[\w+%-][\w+/%=-]{19,}")
# As a flag these name a password. Elsewhere they are a pass over the data, or the working folder.
_SHORT_FLAG = re.compile(r"--?(pass|pwd?)")
# A flag, or the key in a pair of words such as `DB.PASSWORD VALUE`, which yacs takes.
_NAMES_THE_NEXT_WORD = re.compile(r"--?[\w.-]+|[A-Za-z]\w*[._][\w.]+|[A-Z]+")
# A flag that takes NAME:PASSWORD, as curl's do. The second pattern also finds it in running text.
_LOGIN_FLAG = re.compile(r"--(?:[\w-]{0,20}[-_])?user(?:name)?|-u")
_BEFORE_A_LOGIN = re.compile(
    rf"""(?=-)(?<![\w-])(?P<flag>{_LOGIN_FLAG.pattern})(?:=|["'], ?|[ \t]{{1,40}})"""
)
_LOGIN = re.compile(r"(?P<user>[\w.@+\\${}-]*):(?!//|\s)(?P<password>.+)", re.DOTALL)
_NO_VALUE = re.compile(rf"|true|false|none|null|yes|no|on|off|[01]|\*+|\$\{{?\w+\}}?|{MASK}", re.IGNORECASE)
# A number, a path, or a tokenizer's symbol such as [CLS].
_NO_TOKEN = re.compile(r"-?\d{1,6}(\.\d*)?|[~.]{0,2}/[\w./~{}-]*|<.*>|\[.*\]|\W*")
# What follows a flag in a sentence about it.
_PROSE = re.compile(r"([a-z]{1,4}|argument|expected|flag|instead|invalid|missing|option|required|should)\W?")

# In running text, this finds the end of a name that may be a secret's, and what parts it from its value.
_KEYWORD = re.compile(
    r"(?=[acksptACKSPT])(?i:token|key|secret|pass|pwd?|pat\b|auth|cred|sig|cookie)[\w-]{0,40}+"
    r"""(?P<separator>\\?["']?[ \t]{0,40}[=:][ \t]{0,40}|["'], ?|[ \t]{1,40})"""
)
_NAME_SO_FAR = re.compile(r"[\w.-]*")
_VALUE = re.compile(
    r"""\\"(?P<escaped>[^"\n]{0,4096}?)\\"|b?"(?P<double>(?:[^"\\\n]|\\.){0,4096}+)"|"""
    r"""b?'(?P<single>(?:[^'\\\n]|\\.){0,4096}+)'|"""
    # A bare value ends where the next field of a query, a dict or a connection string begins.
    r"""["']?(?P<bare>(?:(?![,;&][\w.-]{1,40}[=:])[^\s"']){1,4096})"""
)
_PLAIN_WORD = re.compile(r"[\w.+-]{0,19}")  # which is too short for any of the shapes
_GLANCE = 64  # characters
_SCHEME = re.compile(r"(?:Bearer|Basic|Token) +", re.IGNORECASE)
# A URL's user and password, or a long user without one.
_USER_INFO = re.compile(
    r"""://(?P<user>[^\s:/"']{0,256}+):(?P<password>[^\s/"]{1,512}|(?!\d*/)[^\s@"]{1,128})@"""
    r"""|://(?P<alone>[^\s:/@"']{16,512}+)@"""
)
# The tokens of known services. Where a group matches, only that part is secret.
_SHAPES = re.compile(
    r"(?=[-ABadeghnpswx])(?<![A-Za-z\d])(?:"
    r"(?:hf|gh[pousr]|npm|[sp]k_(?:live|test))_[A-Za-z\d]{20,}|dapi[\da-f]{32}"
    r"|(?:github_pat_|wandb_v1_|glpat-|nvapi-|pypi-Ag|xox[abeprs]-|sk-(?:proj|ant)-|AIza)[\w-]{20,}"
    r"|sk-[A-Za-z\d]{20,}|A[KS]IA[A-Z\d]{16}\b|eyJ[\w-]{8,512}+\.eyJ[\w-]+\.?[\w-]*"
    r"|Bearer (?P<bearer>[\w.~+/=-]{16,})|hooks\.slack\.com/services/(?P<webhook>[\w/]+)"
    r"|discord(?:app)?\.com/api/webhooks/(?P<discord>[\w/-]+)|api\.telegram\.org/bot(?P<telegram>[\w:-]+)"
    r"|-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----(?P<pem>(?:(?:\s|\\n){1,4}[A-Za-z\d+/=]{4,})+))"
)


@lru_cache(maxsize=4096)
def is_secret(name: str, value: str) -> bool:
    """Return whether this value of an argument, a variable or a key is a secret as a whole."""
    words = _words_of(name)
    if _NO_VALUE.fullmatch(value):
        return False
    if _SHORT_FLAG.fullmatch(name) or (_CERTAIN.search(words) and not _ORDINARY.search(words)):
        is_password = bool(re.search("pass(w|_?phrase)|secret|_pw", words))
        is_pin = bool(_SHORT_FLAG.fullmatch(name) and re.fullmatch(r"\d{4,}", value))  # unlike `--pass 2`
        return is_password or is_pin or not _NO_TOKEN.fullmatch(value) or _is_random(value)
    # Either `use_auth_token`, which takes a token as well as a switch, or a doubtful name.
    is_doubtful = _DOUBTFUL.search(words) and (words.endswith("token") or not _ORDINARY.search(words))
    return bool(is_doubtful) and _looks_like_a_key(value)


def spans_in(text: str) -> list[Span]:
    """Return where the text has secrets, in order. Two of them may overlap."""
    if _PLAIN_WORD.fullmatch(text):  # as most of a record is, and a report reads thousands of them
        return []
    return sorted({*_named(text), *_in_logins(text), *_in_urls(text), *_by_shape(text)})


def values_of_flags(words: Sequence[object]) -> Iterator[tuple[int, int]]:
    """Yield each word of a command line that ends in a secret, as its index and the secret's offset in it.

    Unlike in running text, the end of the value is known here, so it may hold spaces and quotes.
    """
    for index, (before, word) in enumerate(zip(["", *words], words, strict=False)):
        if not isinstance(word, str):
            continue
        name, equals, value = word.partition("=")
        if isinstance(before, str) and _NAMES_THE_NEXT_WORD.fullmatch(before) and not word.startswith("--"):
            # A script or a module called secret_sharing is no key, so there only the value can tell.
            is_module = index >= 2 and words[index - 2] == "-m" and before.islower()
            is_program = not before.startswith("-") and (before.endswith(".py") or is_module)
            offset = _offset_of_secret(before, word)
            if offset is not None and (not is_program or _looks_like_a_key(word)):
                yield index, offset
                continue
        offset = _offset_of_secret(name, value) if equals and re.fullmatch(r"[\w.+-]+", name) else None
        if offset is not None:
            yield index, len(name) + 1 + offset


def _offset_of_secret(name: str, value: str) -> int | None:
    """Return where the secret begins in the value of this flag or key, or None if it holds none."""
    if is_secret(name, value):
        return 0
    login = _LOGIN_FLAG.fullmatch(name) and _LOGIN.fullmatch(value)
    if not login or _NO_VALUE.fullmatch(login["password"]):
        return None
    # Docker's --user takes UID:GID, and many a client's -u takes HOST:PORT.
    is_id_or_port = re.fullmatch(r"\d{1,5}", login["password"]) and (login["user"].isdigit() or name == "-u")
    return None if is_id_or_port else login.start("password")


@lru_cache(maxsize=4096)
def _words_of(name: str) -> str:
    """Return a name's plain form, such as "hub_token" for `--hub-token`, `hubToken` and `HUB_TOKEN`."""
    return "_".join(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()))


def _is_random(value: str) -> bool:
    return bool(_RANDOM.search(value))


def _looks_like_a_key(value: str) -> bool:
    return _is_random(value) or bool(_MIXED.fullmatch(value))


def _named(text: str) -> Iterator[Span]:
    """Yield the secrets that follow their names in running text, as in `token=X` and `"password": "X"`."""
    end = 0
    for keyword in _KEYWORD.finditer(text):
        if keyword.start() < end:
            continue
        backwards = _NAME_SO_FAR.match(text[max(0, keyword.start() - 60) : keyword.start()][::-1])
        name = text[keyword.start() - len(backwards[0] if backwards else "") : keyword.start("separator")]
        separator = keyword["separator"].strip()
        is_flag = not separator.endswith(("=", ":"))
        if is_flag and not name.startswith("-"):
            continue
        scheme = _SCHEME.match(text, keyword.end())
        begin = scheme.end() if scheme else keyword.end()
        # A glance comes first, or a long line of `key=1` would be scanned to its end for every key.
        glance = _VALUE.match(text, begin, begin + _GLANCE)
        found = glance and is_secret(name, glance[glance.lastgroup or 0]) and _VALUE.match(text, begin)
        if not (found and found.lastgroup):
            continue
        value, start = found[found.lastgroup], found.start(found.lastgroup)
        if found.lastgroup == "bare":
            value = _without_closing_marks(value)
            if separator in ("", ":") and _PROSE.fullmatch(value):
                continue
            # As in a parser's "unexpected token: else", or a sample of generated text.
            if separator == ":" and name.lower() == "token" and value.isalpha() and len(value) < 16:
                continue
        if not (is_flag and value.startswith("--")) and is_secret(name, value):
            end = start + len(value)
            yield start, end


def _without_closing_marks(value: str) -> str:
    """Strip the brackets and punctuation after a bare value, which belong to the text around it."""
    closing = "".join(right for left, right in ("()", "[]", "{}") if left not in value)
    return value.rstrip(f",;:.\\{closing}")


def _in_logins(text: str) -> Iterator[Span]:
    """Yield the passwords in running text such as `--user NAME:PASSWORD`."""
    for flag in _BEFORE_A_LOGIN.finditer(text):
        found = _VALUE.match(text, flag.end())
        if found and found.lastgroup:
            start, value = found.start(found.lastgroup), found[found.lastgroup]
            value = _without_closing_marks(value) if found.lastgroup == "bare" else value
            offset = _offset_of_secret(flag["flag"], value)
            if offset is not None:
                yield start + offset, start + len(value)


def _in_urls(text: str) -> Iterator[Span]:
    for url in _USER_INFO.finditer(text):
        if url["password"] and not _NO_VALUE.fullmatch(url["password"]):
            yield url.span("password")
        # Several services take a token in the place of the user's name.
        yield from (url.span(part) for part in ("user", "alone") if _is_random(url[part] or ""))


def _by_shape(text: str) -> Iterator[Span]:
    return (found.span(found.lastgroup or 0) for found in _SHAPES.finditer(text))
