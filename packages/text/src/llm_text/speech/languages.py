"""The languages that Whisper knows, by its codes and the names that OpenAI's API gives them."""

_CODES_AND_NAMES = """
af afrikaans, am amharic, ar arabic, as assamese, az azerbaijani, ba bashkir, be belarusian,
bg bulgarian, bn bengali, bo tibetan, br breton, bs bosnian, ca catalan, cs czech, cy welsh,
da danish, de german, el greek, en english, es spanish, et estonian, eu basque, fa persian,
fi finnish, fo faroese, fr french, gl galician, gu gujarati, ha hausa, haw hawaiian, he hebrew,
hi hindi, hr croatian, ht haitian creole, hu hungarian, hy armenian, id indonesian,
is icelandic, it italian, ja japanese, jw javanese, ka georgian, kk kazakh, km khmer,
kn kannada, ko korean, la latin, lb luxembourgish, ln lingala, lo lao, lt lithuanian,
lv latvian, mg malagasy, mi maori, mk macedonian, ml malayalam, mn mongolian, mr marathi,
ms malay, mt maltese, my myanmar, ne nepali, nl dutch, nn nynorsk, no norwegian, oc occitan,
pa punjabi, pl polish, ps pashto, pt portuguese, ro romanian, ru russian, sa sanskrit,
sd sindhi, si sinhala, sk slovak, sl slovenian, sn shona, so somali, sq albanian, sr serbian,
su sundanese, sv swedish, sw swahili, ta tamil, te telugu, tg tajik, th thai, tk turkmen,
tl tagalog, tr turkish, tt tatar, uk ukrainian, ur urdu, uz uzbek, vi vietnamese, yi yiddish,
yo yoruba, yue cantonese, zh chinese
"""
LANGUAGE_NAMES = dict(entry.strip().split(" ", 1) for entry in _CODES_AND_NAMES.split(","))
WITHOUT_SPACES = frozenset(["bo", "ja", "km", "lo", "my", "th", "yue", "zh"])  # between words
_CODES = {name: code for code, name in LANGUAGE_NAMES.items()}
# Where the standards, or browsers, have another code than Whisper's.
_CODES |= {"fil": "tl", "iw": "he", "jv": "jw", "nb": "no", "mandarin": "zh"}


def language_code(given: str) -> str:
    """Whisper's code for a code, a name or a locale, as in de, German and de-AT."""
    word = given.strip().lower().strip("<|>").replace("_", "-").partition("-")[0]
    return _CODES.get(word, word)
