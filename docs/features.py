"""Write the table of methods and features into the manual."""

import re
from pathlib import Path

from mesokin.process.features import markdown_table

page = Path(__file__).with_name("methods.md")
table = f"<!-- table -->\n\n{markdown_table()}\n\n<!-- end -->"
page.write_text(re.sub(r"<!-- table -->.*<!-- end -->", table, page.read_text(), flags=re.S))
