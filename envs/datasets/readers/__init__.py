"""One module for each storage format, and the cell, header and time parsing that the table formats share."""
