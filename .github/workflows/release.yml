name: release

# Releases the version in stillsane/__init__.py. The image is pushed without a name, then git is tagged, and
# only then is the image named. If `publish` fails, re-run that job: each of its steps can be repeated.
#
# GitHub may refuse its own token when a tag moves past a change to a workflow file. For that, add the
# secret RELEASE_TOKEN: a token that can write this repository's contents and workflows.
on:
  workflow_dispatch:

permissions: {}

concurrency:
  group: release

jobs:
  image:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    permissions:
      contents: read
      packages: write # the image
    outputs:
      tag: ${{ steps.name.outputs.tag }}
      image: ${{ steps.name.outputs.image }}@${{ steps.build.outputs.digest }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          fetch-tags: true
          persist-credentials: false
      - uses: actions/setup-python@5fda3b95a4ea91299a34e894583c3862153e4b97 # v7.0.0
        with:
          python-version-file: .python-version
      - name: Name the release
        id: name
        run: |
          tag="v$(python3 -c 'import stillsane; print(stillsane.__version__)')"
          if git rev-parse --quiet --verify "refs/tags/$tag"; then
            echo "::error::$tag exists. Raise the version in stillsane/__init__.py."
            exit 1
          fi
          {
            echo "tag=$tag"
            echo "image=ghcr.io/${GITHUB_REPOSITORY,,}"
          } >> "$GITHUB_OUTPUT"
      - run: make image-test
      - uses: docker/setup-qemu-action@1f40c72289eff860ee54a304f1438e3cff362e0a # v4.3.0
        with:
          platforms: arm64
          cache-image: false
      - uses: docker/setup-buildx-action@bb05f3f5519dd87d3ba754cc423b652a5edd6d2c # v4.2.0
        with:
          cache-binary: false
      - uses: docker/login-action@dbcb813823bdd20940b903addbd779551569679f # v4.6.0
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ github.token }}
      - uses: docker/build-push-action@53b7df96c91f9c12dcc8a07bcb9ccacbed38856a # v7.3.0
        id: build
        with:
          context: .
          platforms: linux/amd64,linux/arm64
          build-args: REQUIRE_MODEL=1
          outputs: type=image,name=${{ steps.name.outputs.image }},push-by-digest=true,name-canonical=true,push=true
          provenance: mode=max
          sbom: true
          labels: org.opencontainers.image.source=${{ github.server_url }}/${{ github.repository }}
      - name: Pull it as a user would
        env:
          IMAGE: ${{ steps.name.outputs.image }}@${{ steps.build.outputs.digest }}
        # A new package is private. Make it public in its settings, then run this workflow again.
        run: docker logout ghcr.io && docker run --rm "$IMAGE" demo

  publish:
    needs: image
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: write # the tags and the release
      packages: write # the image's names
    env:
      IMAGE: ${{ needs.image.outputs.image }}
      TAG: ${{ needs.image.outputs.tag }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: docker/login-action@dbcb813823bdd20940b903addbd779551569679f # v4.6.0
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ github.token }}
      - name: Tag git, name the image, and announce it
        env:
          GH_TOKEN: ${{ secrets.RELEASE_TOKEN || github.token }}
        run: |
          gh auth setup-git
          .github/scripts/tag-release.sh "$TAG" "$IMAGE"
          docker buildx imagetools create --tag "${IMAGE%@*}:$TAG" --tag "${IMAGE%@*}:${TAG%%.*}" "$IMAGE"
          gh release view "$TAG" || gh release create "$TAG" --verify-tag --generate-notes
