"""Made-up invoices with eight fields, for timing structured output. No two have the same values."""

import random
from typing import NamedTuple

INSTRUCTION = "Extract the fields of this invoice as JSON."
TYPES = {
    "supplier": "string",
    "invoice_number": "string",
    "invoice_date": "string",
    "due_date": "string",
    "customer": "string",
    "currency": "string",
    "tax": "number",
    "total": "number",
}
SCHEMA = {
    "type": "object",
    "properties": {name: {"type": kind} for name, kind in TYPES.items()},
    "required": list(TYPES),
    "additionalProperties": False,
}

PLACES = ["Harbour", "Lantern", "Meadow", "Granite", "Willow", "Copper", "Summit", "Orchard", "Falcon", "Birch"]
TRADES = ["Ink", "Mill", "Timber", "Freight", "Bakery", "Tools", "Glass", "Textiles", "Motors", "Paper"]
GOODS = ["shelves", "cables", "chairs", "boxes", "lamps", "gloves", "panels", "filters"]


class Invoice(NamedTuple):
    text: str
    values: dict[str, object]


def invoice(seed: int) -> Invoice:
    rng = random.Random(seed)
    supplier, customer = map(" ".join, zip(rng.sample(PLACES, 2), rng.sample(TRADES, 2)))
    number = f"INV-{rng.randrange(1000, 10000)}"
    month = rng.randrange(1, 12)
    issued, due = (f"2025-{each:02}-{rng.randrange(1, 29):02}" for each in (month, month + 1))
    currency = rng.choice(["EUR", "USD", "GBP"])
    net = rng.randrange(10_000, 500_000) / 100
    tax = round(net / 5, 2)
    total = round(net + tax, 2)
    text = (
        f"{supplier}\nInvoice {number}\nDate: {issued}\nDue: {due}\nBill to: {customer}\n"
        f"{rng.randrange(2, 40)} {rng.choice(GOODS)}: {net:.2f}\nTax: {tax:.2f}\nTotal: {total:.2f} {currency}"
    )
    return Invoice(text, dict(zip(TYPES, (supplier, number, issued, due, customer, currency, tax, total))))


def num_right(values: dict[str, object], answer: dict[str, object]) -> int:
    """How many of an invoice's fields an answer has right."""
    return sum(answer.get(name) == value for name, value in values.items())
