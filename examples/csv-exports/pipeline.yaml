# yaml-language-server: $schema=../../docs/pipeline.schema.json
# Two overlapping exports from a spreadsheet, with a title, empty rows, semicolons, decimal commas,
# leading zeros, a line break in a cell, and another order of columns in each file.
name: invoices
source:
  path: invoices
  format: csv
  decimal_separator: ","
  null_values: [N/A]
silver:
  path: lake/invoices
columns:
  - {name: invoice_id, type: string, from: Invoice ID}
  - {name: issued, type: date, format: "%d.%m.%Y", required: true}
  - {name: postcode, type: string}
  - {name: item, type: string}
  - {name: amount, type: "decimal(10,2)"}
dedup:
  key: [invoice_id]
