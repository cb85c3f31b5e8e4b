"""A formula on each element of arrays that broadcast. It is internal: compiled networks use it."""
