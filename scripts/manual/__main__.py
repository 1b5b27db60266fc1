"""Rewrites the reference pages that are made from the code: python -m scripts.manual"""

from scripts.manual.pages import generated_pages

for path, text in generated_pages().items():
    path.write_text(text)
