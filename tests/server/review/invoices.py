"""Invented invoices, the script that reads them in place of a model, and a job over them."""

import re
from decimal import Decimal

from reportlab.pdfgen.canvas import Canvas
from table_cases import run

FIELDS = "supplier, number, due date, net float, tax float, total float, lines[](item, quantity int, amount float)"
RULES = ["--check", "net + tax == total", "--check", "sum(lines.amount) == net"]
GOODS = [("Oak boards", 12, "540.00"), ("Brass hinges", 40, "156.00"), ("Linseed oil", 3, "87.50")]
SUPPLIERS = ["Orrin Timber Ltd", "Kestrel Fittings Ltd", "Marlow Joinery Ltd", "Tern Hardware Ltd", "Alder Supply Ltd"]
MISREAD = "Deposit"  # in a document with this word, the script takes that amount for the total


def draw_invoice(path, number, deposit=None, cover=False):
    """Its net is 783.50, its tax 156.70 and its total 940.20."""
    canvas = Canvas(str(path), pagesize=(595, 640))
    if cover:
        canvas.drawString(60, 560, "Please find our invoice overleaf.")
        canvas.showPage()

    def write(x, y, text, size=11, bold=False, right=False):
        canvas.setFont("Helvetica-Bold" if bold else "Helvetica", size)
        (canvas.drawRightString if right else canvas.drawString)(x, y, text)

    canvas.setFillColor("#1f5c4d")
    write(60, 570, SUPPLIERS[number % len(SUPPLIERS)], 22, bold=True)
    canvas.setFillColor("#333333")
    write(60, 550, "Unit 4, Sawmill Lane, Easterby", 10)
    write(60, 490, f"Invoice INV-{4100 + number}", 15, bold=True)
    write(60, 468, f"Payment due {13 + number % 15}/11/2025")
    canvas.setStrokeColor("#c8cfcc")
    for index, (item, quantity, amount) in enumerate([("Item", "Quantity", "Amount"), *GOODS]):
        y = 410 - 30 * index
        write(60, y, item, bold=not index)
        write(400, y, str(quantity), bold=not index, right=True)
        write(535, y, amount, bold=not index, right=True)
        canvas.line(60, y - 11, 535, y - 11)
    net = sum(Decimal(amount) for *_, amount in GOODS)
    sums = [("Net", net), ("VAT", net / 5), ("Total", net + net / 5)]
    if deposit:
        sums.append((MISREAD, Decimal(deposit)))
    for index, (label, amount) in enumerate(sums):
        write(400, 275 - 26 * index, label, bold=label == "Total", right=True)
        write(535, 275 - 26 * index, f"{amount:.2f}", bold=label == "Total", right=True)
    write(60, 70, "Thank you for your order. Please quote the invoice number with your payment.", 9)
    canvas.save()
    return path


def invoice_text(number, deposit=None):
    lines = "".join(f"{item} {quantity} {amount}\n" for item, quantity, amount in GOODS)
    head = f"{SUPPLIERS[0]}\nInvoice INV-{4100 + number}\nPayment due 28/11/2025\n"
    return f"{head}{lines}Net 783.50\nVAT 156.70\nTotal 940.20\n" + (f"{MISREAD} {deposit}\n" if deposit else "")


def read_invoice(document, _):
    def first(pattern):
        return match[1] if (match := re.search(pattern, document)) else None

    return {
        "supplier": first(r"(\w+ \w+ Ltd)"),
        "number": first(r"(INV-\d+)"),
        "due": first(r"due (\d+/\d+/\d+)"),
        "net": first(r"Net\W+([\d.]+)"),
        "tax": first(r"VAT\W+([\d.]+)"),
        "total": first(rf"{MISREAD}\W+([\d.]+)") or first(r"Total\W+([\d.]+)"),
        "lines": [{"item": a, "quantity": str(b), "amount": c} for a, b, c in GOODS if a in document],
    }


def extract(source, out, *flags):
    run("extract", source, "--schema", FIELDS, *RULES, "-o", out, *flags)
    return out
