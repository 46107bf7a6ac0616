"""The programs that people point at Headway. It serves them well without being told about them."""
