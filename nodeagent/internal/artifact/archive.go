package artifact

import (
	"archive/tar"
	"archive/zip"
	"bufio"
	"compress/bzip2"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"os"
	"strings"

	"github.com/klauspost/compress/zstd"
	"github.com/ulikunitz/xz"
	"golang.org/x/sys/unix"
)

// format is how a download is packed. The zero format is a plain file.
type format struct {
	extension  string
	tar, zip   bool
	decompress func(io.Reader) (io.Reader, error) // nil if it is not compressed
}

// isArchive reports whether the format holds a tree of files, and not just one.
func (f format) isArchive() bool { return f.tar || f.zip }

// formats are tried in order, so tar.gz must come before gz.
var formats = []format{
	{extension: "zip", zip: true},
	{extension: "tar", tar: true},
	{extension: "tar.gz", tar: true, decompress: gunzip},
	{extension: "tgz", tar: true, decompress: gunzip},
	{extension: "tar.bz2", tar: true, decompress: bunzip},
	{extension: "tbz2", tar: true, decompress: bunzip},
	{extension: "tar.xz", tar: true, decompress: unxz},
	{extension: "txz", tar: true, decompress: unxz},
	{extension: "tar.zst", tar: true, decompress: unzstd},
	{extension: "tzst", tar: true, decompress: unzstd},
	{extension: "gz", decompress: gunzip},
	{extension: "bz2", decompress: bunzip},
	{extension: "xz", decompress: unxz},
	{extension: "zst", decompress: unzstd},
}

func gunzip(r io.Reader) (io.Reader, error) { return gzip.NewReader(r) }
func bunzip(r io.Reader) (io.Reader, error) { return bzip2.NewReader(r), nil }
func unxz(r io.Reader) (io.Reader, error)   { return xz.NewReader(r) }

// unzstd returns a decoder that starts no goroutine, and so need not be closed.
func unzstd(r io.Reader) (io.Reader, error) {
	return zstd.NewReader(r, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(128<<20))
}

// detectFormat returns the format that the archive option names, or if that is empty, the
// one that the name's extension shows. It also returns the name without that extension.
func detectFormat(name, option string) (f format, stem string, err error) {
	if option == "false" {
		return format{}, name, nil
	}
	for _, f := range formats {
		stem, hasExtension := strings.CutSuffix(name, "."+f.extension)
		detected := option == "" && hasExtension
		if detected || option == f.extension {
			return f, stem, nil
		}
	}
	if option != "" {
		return format{}, "", fmt.Errorf("there is no kind of archive called %q", option)
	}
	return format{}, name, nil
}

// unpack writes what a download holds. If that is a single file, it gets the given name.
func (w *writer) unpack(file *os.File, f format, name string) error {
	err := w.extract(file, f, name)
	if err != nil && f.extension != "" {
		return fmt.Errorf("cannot unpack it as %s: %w", f.extension, err)
	}
	return err
}

func (w *writer) extract(file *os.File, f format, name string) error {
	if f.zip {
		return w.unzip(file)
	}
	var content io.Reader = bufio.NewReader(file)
	if f.decompress != nil {
		var err error
		content, err = f.decompress(content)
		if err != nil {
			return err
		}
	}
	if f.tar {
		return w.untar(tar.NewReader(w.cancellable(content)))
	}
	return w.writeFile(name, executableMode, content)
}

// untar writes directories, files and links, and skips entries of other types, such as devices.
func (w *writer) untar(archive *tar.Reader) error {
	for {
		h, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return err
		}
		switch h.Typeflag {
		case tar.TypeDir:
			err = w.mkdirAll(h.Name)
		case tar.TypeReg, tar.TypeGNUSparse:
			err = w.writeFile(h.Name, fs.FileMode(h.Mode), archive)
		case tar.TypeSymlink:
			err = w.symlink(h.Name, h.Linkname)
		case tar.TypeLink:
			err = w.hardLink(h.Name, h.Linkname)
		}
		if err != nil {
			return err
		}
	}
}

func (w *writer) unzip(file *os.File) error {
	info, err := file.Stat()
	if err != nil {
		return err
	}

	// zip.NewReader loads the whole list of files, so only a limit on what it reads bounds its memory.
	limited := &limitedReaderAt{ReaderAt: file, remaining: int64(w.limits.Files)*256 + 1<<20}
	archive, err := zip.NewReader(limited, info.Size())
	if limited.remaining < 0 {
		return errTooManyFiles(w.limits.Files)
	}
	if err != nil {
		return err
	}
	limited.remaining = math.MaxInt64

	for _, entry := range archive.File {
		if err := w.unzipEntry(entry); err != nil {
			return err
		}
	}
	return nil
}

func (w *writer) unzipEntry(entry *zip.File) error {
	content, err := entry.Open()
	if err != nil {
		return err
	}
	defer content.Close()
	name := strings.ReplaceAll(entry.Name, `\`, "/") // Some programs on Windows write backslashes.
	mode := entry.Mode()
	switch {
	case mode.IsDir() || strings.HasSuffix(name, "/"):
		return w.mkdirAll(name)
	case mode.Type() == fs.ModeSymlink:
		target, err := io.ReadAll(io.LimitReader(content, unix.PathMax))
		if err != nil {
			return err
		}
		return w.symlink(name, string(target))
	default:
		return w.writeFile(name, mode, content)
	}
}

// limitedReaderAt fails once more than a number of bytes have been asked of it in all.
type limitedReaderAt struct {
	io.ReaderAt
	remaining int64
}

func (r *limitedReaderAt) ReadAt(p []byte, at int64) (int, error) {
	r.remaining -= int64(len(p))
	if r.remaining < 0 {
		return 0, zip.ErrFormat
	}
	return r.ReaderAt.ReadAt(p, at)
}
