package docker

import (
	"archive/tar"
	"bytes"
	"context"
	"debug/elf"
	"encoding/binary"
	"fmt"
	"runtime"
	"strings"

	"github.com/moby/moby/client"
)

// The image of the pause container is made here, so that there is none to pull. It holds
// one program, which sleeps for ever. Muster itself would take megabytes for that in each alloc.
const (
	pauseImage = "muster.invalid/holder:1"
	pausePath  = "/hold"
)

// pauseCode is the program's machine code, by architecture.
var pauseCode = map[string]struct {
	machine elf.Machine
	code    []byte
}{
	"amd64": {machine: elf.EM_X86_64, code: []byte{
		0xb8, 34, 0, 0, 0, // mov eax, SYS_pause
		0x0f, 0x05, // syscall
		0xeb, 0xf7, // jmp to the start
	}},
	"arm64": {machine: elf.EM_AARCH64, code: []byte{
		0x00, 0x00, 0x80, 0xd2, // mov x0, 0
		0x01, 0x00, 0x80, 0xd2, // mov x1, 0
		0x02, 0x00, 0x80, 0xd2, // mov x2, 0
		0x03, 0x00, 0x80, 0xd2, // mov x3, 0
		0x28, 0x09, 0x80, 0xd2, // mov x8, SYS_ppoll
		0x01, 0x00, 0x00, 0xd4, // svc 0
		0xfa, 0xff, 0xff, 0x17, // b to the start
	}},
}

// pauseProgram returns an executable file: an ELF header, one segment that maps the whole file, and the code.
func pauseProgram(arch string) ([]byte, error) {
	program, known := pauseCode[arch]
	if !known {
		return nil, fmt.Errorf("bridge mode needs an amd64 or arm64 node, and this is %s", arch)
	}

	const (
		loadAddress = 0x400000
		headerSize  = 64
		segmentSize = 56
	)
	size := uint64(headerSize + segmentSize + len(program.code))
	var file struct {
		Header  elf.Header64
		Segment elf.Prog64
		Code    [32]byte
	}
	file.Header = elf.Header64{
		Ident:     [elf.EI_NIDENT]byte{0x7f, 'E', 'L', 'F', byte(elf.ELFCLASS64), byte(elf.ELFDATA2LSB), byte(elf.EV_CURRENT)},
		Type:      uint16(elf.ET_EXEC),
		Machine:   uint16(program.machine),
		Version:   uint32(elf.EV_CURRENT),
		Entry:     loadAddress + headerSize + segmentSize,
		Phoff:     headerSize,
		Ehsize:    headerSize,
		Phentsize: segmentSize,
		Phnum:     1,
	}
	file.Segment = elf.Prog64{
		Type:   uint32(elf.PT_LOAD),
		Flags:  uint32(elf.PF_R | elf.PF_X),
		Vaddr:  loadAddress,
		Filesz: size,
		Memsz:  size,
		Align:  1 << 16,
	}
	copy(file.Code[:], program.code)
	return binary.Append(nil, binary.LittleEndian, file)
}

// pauseArchive returns the image's file system as a tar archive.
func pauseArchive() (*bytes.Buffer, error) {
	program, err := pauseProgram(runtime.GOARCH)
	if err != nil {
		return nil, err
	}

	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	if err := w.WriteHeader(&tar.Header{Name: strings.TrimPrefix(pausePath, "/"), Mode: 0o555, Size: int64(len(program))}); err != nil {
		return nil, err
	}
	if _, err := w.Write(program); err != nil {
		return nil, err
	}
	return &archive, w.Close()
}

// ensurePauseImage gives the engine the image, unless it has it.
func (d *Driver) ensurePauseImage(ctx context.Context) error {
	if d.hasImage(ctx, pauseImage) {
		return nil
	}
	archive, err := pauseArchive()
	if err != nil {
		return err
	}
	source := client.ImageImportSource{Source: archive, SourceName: "-"}
	body, err := d.engine().ImageImport(ctx, source, pauseImage, client.ImageImportOptions{})
	if err != nil {
		return err
	}
	defer body.Close()
	return readProgress(body, nil)
}
