"""`qwenlet review`: a page on which a person checks and corrects what `extract` wrote."""
