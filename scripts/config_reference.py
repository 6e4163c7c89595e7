"""Write the reference in docs/config.md from the schema: python scripts/config_reference.py"""

from pathlib import Path

from minitrain.config.help import keys_by_table

PAGE = Path(__file__).parents[1] / "docs" / "config.md"
MARK = "<!-- scripts/config_reference.py writes the rest of this page from the schema. -->\n"


def current_page() -> str:
    lines = []
    for table, keys in keys_by_table().items():
        lines += ["", f"### `[{table}]`", "", "| key | default | meaning |", "| --- | --- | --- |"]
        for name, choices, default, meaning in keys:
            if any(f"`{choice}`" not in meaning for choice in choices):
                meaning += f" One of {', '.join(f'`{choice}`' for choice in choices)}."
            shown = default if default == "unset" else f"`{default}`"
            lines.append(f"| `{name}` | {shown} | {meaning} |")
    return PAGE.read_text("utf-8").partition(MARK)[0] + MARK + "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(current_page(), "utf-8")
