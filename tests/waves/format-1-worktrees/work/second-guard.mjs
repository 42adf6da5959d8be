// pmd's guard: the limits that only an extension inside pi can keep.
