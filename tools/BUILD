exports_files(["check_sass"])
