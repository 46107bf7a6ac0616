"""The one reader of users' files: JSON Lines, a JSON array, a batch file or a table, recognised by content.

Every form of a file gives the same records. What could be read in two ways raises `BadInput`, which
names the file, the line and the cause.
"""

from sidecar.tools.records.lines import Line, name_of, read_lines
from sidecar.tools.records.reader import read_records, records_in
from sidecar.tools.records.record import Record

__all__ = ["Line", "Record", "name_of", "read_lines", "read_records", "records_in"]
