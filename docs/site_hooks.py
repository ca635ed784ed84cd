"""What MkDocs needs to show the pages as a repository's viewer does."""

import re


def on_page_markdown(markdown: str, **_: object) -> str:
    """GitHub wants a bar within a table's code span escaped, and MkDocs would show that backslash."""

    def unescaped(row: re.Match[str]) -> str:
        return re.sub(r"`[^`]*`", lambda span: span[0].replace("\\|", "|"), row[0])

    return re.sub(r"^\|.*", unescaped, markdown, flags=re.M)
