"""A small folder of notes, for the tests of search."""

NOTES = {
    "lease.txt": "The tenant pays 900 pounds on the first day of each month.",
    "garden/birds.md": "# Birds\n\nRed kites nest in tall oaks.",
    "a.txt": "Invoice QX-4711 has been settled.",
    "b.txt": "Invoice QX-4717 has been settled.",
    "zh.txt": "仓库的钥匙放在前台。",
}
