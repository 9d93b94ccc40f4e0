"""How right `extract` is on receipts and invoices, beside plain JSON from the same model.

It needs clones of zzzDavid/ICDAR-2019-SROIE and invoice-x/invoice2data, whose makers labelled them:

    python benchmarks/extraction.py MODEL --sroie SROIE/data --invoices invoice2data/tests/compare

A company is right if one name contains the other. A value is flagged if its status is anything but `found`.
"""

import argparse
import datetime
import json
import random
import re
import tempfile
import time
from collections import Counter
from pathlib import Path

from reportlab.pdfgen.canvas import Canvas

import qwenlet
from qwenlet.tables.printed import parse_printed
from qwenlet.tables.spelling import Spelling

RECEIPT_FIELDS = "company, date date, total float"
INVOICE_FIELDS = "issuer, invoice_number, date date, total float"
LINES_PER_PAGE = 17
PAYMENTS = ["Card payment", "Transfer", "Direct debit", "Standing order", "Cheque"]


def receipt_text(path):
    """The words of a receipt, with the boxes that stand side by side on one line."""
    lines = []
    for entry in filter(None, path.read_text(errors="replace").splitlines()):
        *corners, text = entry.split(",", 8)
        left, top, bottom = int(corners[0]), int(corners[1]), int(corners[5])
        if lines and lines[-1][0] < (top + bottom) / 2 < lines[-1][1]:
            lines[-1][2].append((left, text))
        else:
            lines.append((top, bottom, [(left, text)]))
    return "\n".join(" ".join(text for _, text in sorted(words)) for *_, words in lines)


def receipts(data, numbers, folder):
    """Each receipt's file and labels. The labels' dates are as printed, and Malaysia writes the day first."""
    for number in numbers:
        key = json.loads((data / f"key/{number:03}.json").read_text())
        (folder / f"{number:03}.txt").write_text(receipt_text(data / f"box/{number:03}.csv"))
        try:
            date = parse_printed(key["date"], "date", Spelling(".", "dmy"))
            total = parse_printed(key["total"], "number", Spelling("."))
        except ValueError:
            print(f"Receipt {number} is left out, as its label cannot be read: {key}")
            continue
        yield folder / f"{number:03}.txt", {"company": key["company"], "date": date, "total": total}


def invoices(folder):
    for path in sorted(folder.glob("*.pdf")):
        key = json.loads(path.with_suffix(".json").read_text())[0]
        if "amount" in key:  # one file is only a test of line items
            yield path, {name: key[name] for name in ("issuer", "invoice_number", "date")} | {"total": key["amount"]}


def is_right(name, value, expected):
    if name in ("date", "total") or value is None:
        return value == expected
    one, other = (re.sub(r"[\W_]", "", str(text)).casefold() for text in (value, expected))
    return one == other or (name != "invoice_number" and len(one) > 2 and (one in other or other in one))


def report(label, labelled, values, flags, seconds, verbose):
    counts = Counter()
    for (path, key), value, flagged in zip(labelled, values, flags):
        for name, expected in key.items():
            right = is_right(name, value.get(name), expected)
            counts.update(all=1, right=right, flagged=name in flagged, silent=not right and name not in flagged)
            counts[name] += right
            if verbose and (not right or name in flagged):
                print(path.name, name, repr(value.get(name)), "for", repr(expected), "flagged" * (name in flagged))
    shares = " | ".join(f"{counts[name] / counts['all']:.0%}" for name in ("right", "silent", "flagged"))
    each = ", ".join(f"{name} {counts[name]}" for name in labelled[0][1])
    print(f"| {label} | {shares} | {seconds / len(labelled):.1f} | {each} of {len(labelled)} |", flush=True)


def measure(model, label, labelled, fields, args):
    paths = [path for path, _ in labelled]
    start = time.process_time()
    results = model.extract(paths, fields)
    flags = [{name for name, evidence in result.evidence.items() if evidence.status != "found"} for result in results]
    flags = [found if result.evidence else set(result.value) for found, result in zip(flags, results)]
    values = [result.value for result in results]
    report(f"{label}, extract", labelled, values, flags, time.process_time() - start, args.verbose)
    if args.no_plain:
        return
    start = time.process_time()
    values = []
    for path in paths:
        content = [{"type": "file", "file": path}, f"Extract these fields as JSON: {fields}"]
        options = {"schema": fields, "temperature": 0, "think": False, "max_tokens": 200}
        values.append(model.chat([{"role": "user", "content": content}], **options).parsed or {})
    report(f"{label}, plain JSON", labelled, values, [()] * len(paths), time.process_time() - start, False)


def measure_statement(model, path, num_pages):
    """How many lines of a made-up bank statement come out rightly, and exactly once."""
    chance = random.Random(0)
    canvas = Canvas(str(path))
    expected = Counter()
    for page in range(num_pages):
        rows = [("Date", "Description", "Amount")]
        for line in range(LINES_PER_PAGE):
            date = datetime.date(2026, 1, 1) + datetime.timedelta(page * LINES_PER_PAGE + line)
            description = f"{chance.choice(PAYMENTS)} {chance.randrange(1000, 9999)}"
            amount = chance.randrange(-150_000, 150_000) / 100
            rows.append((f"{date:%d/%m/%Y}", description, f"{amount:,.2f}"))
            expected[date.isoformat(), description, amount] += 1
        for line, (date, description, amount) in enumerate(rows):
            canvas.drawString(60, 760 - 24 * line, date)
            canvas.drawString(180, 760 - 24 * line, description)
            canvas.drawRightString(520, 760 - 24 * line, amount)
        canvas.showPage()
    canvas.save()
    start = time.process_time()
    result = model.extract(path, "lines[](date date, description, amount float)")
    given = Counter(tuple(line.values()) for line in result.value["lines"])
    print(
        f"Statement: {sum(given[line] == 1 for line in expected)} of {len(expected)} lines exactly once,",
        f"{(given - expected).total()} others, needs_review {result.needs_review},",
        f"{time.process_time() - start:.0f} CPU seconds",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--sroie", type=Path)
    parser.add_argument("--receipts", default="5:400:10", help="their numbers, as START:STOP:STEP")
    parser.add_argument("--invoices", type=Path)
    parser.add_argument("--statement", type=int, metavar="PAGES")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--no-plain", action="store_true")
    parser.add_argument("--verbose", action="store_true", help="list each value that is wrong or flagged")
    args = parser.parse_args()
    print("| | Right | Wrong, unflagged | Flagged | CPU seconds each | Right, by field |\n" + "| --- " * 6 + "|")
    with qwenlet.load(args.model, threads=args.threads) as model, tempfile.TemporaryDirectory() as folder:
        if args.sroie:
            numbers = range(*map(int, args.receipts.split(":")))
            measure(model, "SROIE", list(receipts(args.sroie, numbers, Path(folder))), RECEIPT_FIELDS, args)
        if args.invoices:
            measure(model, "invoice2data", list(invoices(args.invoices)), INVOICE_FIELDS, args)
        if args.statement:
            measure_statement(model, Path(folder, "statement.pdf"), args.statement)


if __name__ == "__main__":
    main()
