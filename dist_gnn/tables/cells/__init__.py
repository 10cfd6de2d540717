"""Parsing the cells of a column: numbers, dates, ids, labels, lists and text."""
