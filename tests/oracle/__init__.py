"""Random stories of a user, lanes and pmd, judged by plain git.

files      a folder's files as plain data
plain_git  the judge: a real `git merge` in a scratch repository
project    the user's repository, under a random choice of git settings
edits      what a user or a lane does to files
user       what the user does between commands
lane       a lane that the story steers, and what it does
contract   what pmd must do with a lane's work, given the judge's merges
starts     the commands that start and end lanes, each with its assertions
landings   the same for apply and release
story      chooses the steps
"""

import pytest

pytest.register_assert_rewrite("oracle.landings", "oracle.project", "oracle.starts", "oracle.story")
