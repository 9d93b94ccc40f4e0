"""Patterns for what stands beside the digits of an amount, for the reader and for the parser of values."""

DASH = "[-−–‐‑‒－]"
CURRENCY_SIGN = "[A-Z]{0,2}[$€£¥₹₪₩₽₺]"
CURRENCY = rf"(?:{CURRENCY_SIGN}|EUR|USD|GBP|CHF|JPY|CNY|CAD|AUD|INR|PLN|SEK|NOK|DKK|CZK|BRL|MXN|zł|kr|Kč|RM|R[sp]\.?)"
