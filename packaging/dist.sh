#!/bin/sh
# Builds a release into dist/, or into $DIST: an archive for each OS/ARCH given,
# a .deb for each Linux one, and their checksums.
# It needs Go, git, GNU tar, zip and dpkg-deb.
set -eu
umask 022
cd "$(dirname "$0")/.."
[ $# -gt 0 ] || set -- linux/amd64 linux/arm64 darwin/amd64 darwin/arm64 windows/amd64

version=$(sed -n 's/^const Version = "\(.*\)"$/\1/p' internal/release/release.go)
stamp=$(git rev-parse HEAD)
[ -z "$(git status --porcelain)" ] || stamp=$stamp+
: "${SOURCE_DATE_EPOCH:=$(git log -1 --format=%ct)}"
export SOURCE_DATE_EPOCH CGO_ENABLED=0 LC_ALL=C TZ=UTC
mkdir -p "${DIST:=dist}"
out=$(cd "$DIST" && pwd)
rm -f "$out"/muster_* "$out/SHA256SUMS"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

settle() { find "$1" -exec touch --date "@$SOURCE_DATE_EPOCH" {} +; }

# deb ARCH DIR packs what is laid out for an archive in DIR.
deb() {
	root=$work/deb-$1
	install -D -m 755 "$2/muster" "$root/usr/bin/muster"
	install -D -m 644 -t "$root/lib/systemd/system" packaging/*.service
	install -D -m 600 packaging/muster.hcl "$root/etc/muster/muster.hcl" # it may come to hold a token
	install -D -m 644 "$2/completion/muster.bash" "$root/usr/share/bash-completion/completions/muster"
	install -D -m 644 "$2/completion/muster.zsh" "$root/usr/share/zsh/vendor-completions/_muster"
	install -D -m 644 "$2/completion/muster.fish" "$root/usr/share/fish/vendor_completions.d/muster.fish"
	install -D -m 644 LICENSE "$root/usr/share/doc/muster/copyright"
	cp -R README.md docs examples "$root/usr/share/doc/muster/"
	size=$(du -sk --apparent-size "$root" | cut -f 1)
	install -D -m 755 -t "$root/DEBIAN" packaging/debian/postinst packaging/debian/prerm packaging/debian/postrm
	install -m 644 packaging/debian/conffiles "$root/DEBIAN"
	sed "s/@VERSION@/$version/; s/@ARCH@/$1/; s/@SIZE@/$size/" packaging/debian/control >"$root/DEBIAN/control"
	settle "$root"
	dpkg-deb --root-owner-group -Zgzip -z6 --build "$root" "$out/muster_${version}_$1.deb" >/dev/null
}

for target; do
	os=${target%/*} arch=${target#*/}
	name=muster_${version}_${os}_$arch
	echo "building $name" >&2
	mkdir "$work/$name"
	GOOS=$os GOARCH=$arch go build -buildvcs=false -trimpath="${TRIMPATH:-true}" \
		-ldflags "-s -w -X muster/internal/release.stamp=$stamp" -o "$work/$name/" .
	cp -R LICENSE README.md docs examples internal/cli/completion "$work/$name/"
	if [ "$os" = linux ]; then
		cp packaging/*.service packaging/muster.hcl "$work/$name/"
		deb "$arch" "$work/$name"
	fi
	settle "$work/$name"
	if [ "$os" = windows ]; then
		(cd "$work" && find "$name" | sort | zip -q -X -@ "$out/$name.zip")
	else
		tar --sort=name --owner=0 --group=0 --numeric-owner -C "$work" -I 'gzip -n' -cf "$out/$name.tar.gz" "$name"
	fi
done

cd "$out"
sha256sum muster_* | tee SHA256SUMS
