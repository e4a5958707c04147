#!/bin/sh
# Usage: tag-release.sh v1.2.3 ghcr.io/owner/stillsane@sha256:...
#
# Tags a commit whose action.yml pulls the image, and moves the major tag to it.
# That commit is on no branch, so the branches go on building their own Dockerfile.
set -eu
tag=$1
image=$2
major=${tag%%.*}

# An earlier attempt may have got this far.
if git fetch --quiet origin "refs/tags/$tag" 2>/dev/null; then
    git show FETCH_HEAD:action.yml | grep -qxF "  image: docker://$image" && exit 0
    echo "$tag exists, and names another image." >&2
    exit 1
fi

git switch --quiet --detach
sed -i "s|^  image: Dockerfile\$|  image: docker://$image|" action.yml
git -c user.name='github-actions[bot]' -c user.email='41898282+github-actions[bot]@users.noreply.github.com' \
    commit --quiet --message "Release $tag" action.yml
git push --atomic origin "HEAD:refs/tags/$tag" "+HEAD:refs/tags/$major"
