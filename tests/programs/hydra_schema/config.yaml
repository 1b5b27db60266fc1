defaults:
  - schema
  - _self_

width: 4
hidden: ${double:${width}}
