"""Word's, Excel's and PowerPoint's files."""
